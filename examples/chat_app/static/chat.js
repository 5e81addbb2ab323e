// `draw` shows a run, whether it was fetched or is arriving live. Text only ever becomes text nodes.
import { apply, follow } from "./stream.js";

const $ = (selector) => document.querySelector(selector);
const STAGES = ["ordered", "packed", "shipped", "delivered"];
const STATUSES = { pending: "running", ok: "done", error: "failed" };
const runs = new Map();

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function orderCard({ number, item, stage, arrives }) {
  const reached = STAGES.indexOf(stage);
  const stages = STAGES.map((name, at) => element("li", at <= reached ? "reached" : "", name));
  return element(
    "article",
    "card",
    element("small", "", `Order ${number}`),
    element("h3", "", item),
    element("p", "", `Arrives ${arrives}`),
    element("ol", "", ...stages),
  );
}

function itemNode(item) {
  if (item.type === "text") return element("p", "bubble", item.content);
  if (item.type === "data") return orderCard(item.payload);
  const status = element("small", "", STATUSES[item.status]);
  return element("p", `chip ${item.status}`, element("code", "", item.name), status);
}

function draw(id, changes) {
  if (!runs.has(id)) {
    const node = $("#runs").appendChild(element("section", "run"));
    runs.set(id, { node, status: "pending", transcript: [], segments: [] });
  }
  const run = Object.assign(runs.get(id), changes);
  const nodes = run.transcript.map(itemNode);
  if (run.status === "pending" && !nodes.length) nodes.push(element("p", "bubble waiting", "…"));
  if (run.status === "failed") nodes.push(element("p", "bubble failed", run.error));
  if (run.input) nodes.unshift(element("p", "bubble mine", run.input));

  // A node that has not changed stays, and with it a spinner's turn and the reader's selection.
  nodes.forEach((node, at) => {
    const old = run.node.children[at];
    if (!old) run.node.append(node);
    else if (!old.isEqualNode(node)) old.replaceWith(node);
  });
  while (run.node.children.length > nodes.length) run.node.lastChild.remove();
  allowSending();
}

function allowSending() {
  $("form button").disabled = [...runs.values()].some((run) => run.status === "pending");
}

async function call(url, options) {
  const response = await fetch(url, options);
  const body = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(body.error ?? body.detail ?? `HTTP ${response.status}`);
  return body;
}

const { thread } = await call("threads", { method: "POST" });
const api = `chat/api/v1/threads/${thread}`;

/** A pending run's items come from the stream, which may be ahead of this fetch. */
async function refresh() {
  for (const run of (await call(api)).runs) {
    draw(run.id, run.status === "pending" ? { input: run.input } : run);
  }
}

function onFrame(kind, frame) {
  const id = frame.runId;
  if (kind === "stale" || kind === "done" || kind === "failure") return refresh().catch(console.warn);
  if (!id) return;
  if (!runs.has(id)) {
    // Another tab asked, and frames do not say what.
    draw(id, {});
    refresh().catch(console.warn);
  }
  const { status, segments } = runs.get(id);
  if (status === "pending") draw(id, { transcript: apply(segments, kind, frame) });
}

async function ask(text) {
  const run = crypto.randomUUID();
  $("#notice").textContent = "";
  draw(run, { input: text });
  $("main").scrollTop = 0;
  try {
    const headers = { "Content-Type": "application/json" };
    await call(`threads/${thread}/questions`, { method: "POST", headers, body: JSON.stringify({ run, text }) });
  } catch (error) {
    // Once a run has begun, the stream tells how it ends.
    if (runs.get(run).segments.length) return;
    runs.get(run).node.remove();
    runs.delete(run);
    $("#notice").textContent = error.message;
    $("input").value ||= text;
    allowSending();
  }
}

await refresh();
// Starting at the last run that was fetched leaves no moment in which a run could slip by.
const start = [...runs.keys()].at(-1) ?? "first";
follow(
  async () => {
    const { token, url } = await call(`${api}/stream-token`, { method: "POST" });
    return { token, url: `${url}?run=${start}` };
  },
  onFrame,
  (live) => Object.assign($("#connection"), { textContent: live ? "Live" : "Reconnecting", className: live ? "live" : "" }),
);

$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("input").value.trim();
  $("input").value = "";
  if (text) ask(text);
});
for (const button of document.querySelectorAll("#welcome button")) {
  button.addEventListener("click", () => ask(button.textContent));
}
$("#new").addEventListener("click", async () => {
  await call("threads?new=true", { method: "POST" });
  location.reload();
});
document.body.classList.add("ready");
allowSending();
