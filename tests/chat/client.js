// Follows threads with PromptJuggler's own client, and prints a line of JSON for all it reports.
import { PromptJugglerStream } from "@promptjuggler/browser";

const [base, key, query, ...threads] = process.argv.slice(2);
const events = ["connected", "disconnected", "transcript", "done", "failure", "gap", "stale"];

for (const thread of threads) {
  const stream = new PromptJugglerStream({
    reconnectDelayMs: { min: 20, max: 100 },
    async getToken() {
      const answer = await fetch(`${base}/api/v1/threads/${thread}/stream-token`, {
        method: "POST",
        headers: { Authorization: `Bearer ${key}` },
      });
      const { token, url } = await answer.json();
      return { token, url: url + query };
    },
  });
  for (const kind of events) {
    stream.on(kind, (details) => console.log(JSON.stringify({ kind, thread, ...details })));
  }
  stream.connect();
}
