// A small client of the stream, so that the page needs no build step.
// An app with a bundler can use the npm package @promptjuggler/browser in its place.

/** Call `onFrame(kind, frame)` for ever, resuming after the last frame when the line drops. */
export async function follow(getGrant, onFrame, onConnection) {
  let cursor;
  for (;;) {
    let pause = 1000;
    try {
      const { token, url } = await getGrant();
      const headers = { Authorization: `Bearer ${token}`, ...(cursor && { "Last-Event-ID": cursor }) };
      const response = await fetch(url, { headers });
      if (!response.ok) throw new Error(`HTTP ${response.status}`);
      onConnection(true);
      for await (const { id, event, data } of events(response.body)) {
        cursor = id;
        if (event === "reconnect") pause = 0;
        else onFrame(event, JSON.parse(data));
      }
    } catch (error) {
      console.warn("The stream dropped:", error);
    }
    if (pause) onConnection(false);
    await new Promise((resume) => setTimeout(resume, pause));
  }
}

async function* events(body) {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const blocks = (rest + chunk.value).split("\n\n");
    rest = blocks.pop();
    for (const block of blocks.filter((block) => !block.startsWith(":"))) {
      yield Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s)));
    }
  }
}

/** Apply a frame to a run's segments, and return its items in the shape of a fetched run's. */
export function apply(segments, kind, frame) {
  const { segment, ref, tool } = frame;
  if (kind === "reset") segments.splice(segment, Infinity, []);
  if (kind === "token") segments[segment].push({ type: "text", content: frame.text });
  if (kind === "data") segments[segment].push({ type: "data", tool, payload: frame.payload });
  if (kind === "tool_start") segments[segment].push({ type: "tool", name: tool, status: "pending", ref });
  if (kind === "tool_end") segments.flat().find((item) => item.ref === ref).status = frame.status;

  const items = [];
  for (const item of segments.flat()) {
    if (item.type === "text" && items.at(-1)?.type === "text") items.at(-1).content += item.content;
    else items.push({ ...item });
  }
  return items;
}
