
// Follows a session as it grows. Nodes are changed in place, and never replaced without need,
// so the reader's scroll position, selection and opened rows all stay as they are.
const READERS_OWN = new Set(["open", "tabindex", "aria-current"]);

function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName || old.id !== fresh.id) return old.replaceWith(fresh);
  if (old.nodeType === Node.TEXT_NODE) {
    if (fresh.data.startsWith(old.data)) old.appendData(fresh.data.slice(old.length));
    else old.data = fresh.data;
    return;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (READERS_OWN.has(name) || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  arrange(old, [...fresh.childNodes], morph);
}

// Gives `parent` these children. Those with ids are matched by id, and the others in order.
function arrange(parent, children, update) {
  const ids = new Set(children.map((child) => child.id));
  const known = new Map();
  const others = [];
  for (const child of [...parent.childNodes]) {
    if (!child.id) others.push(child);
    else if (ids.has(child.id)) known.set(child.id, child);
    else child.remove();
  }
  others.reverse();
  let next = parent.firstChild;
  for (const child of children) {
    const kept = child.id ? known.get(child.id) : others.pop();
    if (kept && kept === next) next = next.nextSibling;
    else parent.insertBefore(kept ?? child, next);
    if (kept) update?.(kept, child);
  }
  for (const child of others) child.remove();
}

function apply({ parts, order }) {
  const atEnd = scrollY > 0 && innerHeight + scrollY > root.scrollHeight - 40;
  const added = new Map();
  for (const [id, html] of Object.entries(parts)) {
    const template = document.createElement("template");
    template.innerHTML = html;
    const old = document.getElementById(id);
    if (old) morph(old, template.content.firstChild);
    else added.set(id, template.content.firstChild);
  }
  if (order) arrange($("#rows"), order.map((id) => added.get(id) ?? document.getElementById(id)));
  document.title = $(".bar .title").textContent = $("h1").textContent;
  if (atEnd) scrollTo(0, root.scrollHeight);
}

// It asks rather than holds a stream open, since a browser gives all tabs six connections in all.
ready(async () => {
  if (!document.body.dataset.live) return;
  const url = new URL(document.body.dataset.live, location);
  const sign = $(".live");
  let changedAt = -Infinity;
  for (;;) {
    const active = performance.now() - changedAt < 15000;
    await new Promise((resolve) => setTimeout(resolve, active ? 60 : 700));
    if (document.hidden) continue;
    try {
      const response = await fetch(url);
      if (!response.ok) throw new Error(response.statusText);
      const changes = await response.json();
      if (changes.revision !== url.searchParams.get("since")) {
        apply(changes);
        url.searchParams.set("since", changes.revision);
        changedAt = performance.now();
      }
      sign.dataset.state = active ? "live" : "";
    } catch {
      changedAt = -Infinity;
      sign.dataset.state = "offline";
    }
    if (sign.textContent !== sign.dataset.state) sign.textContent = sign.dataset.state;
    // An old session can end on a pending call, which must not seem to be at work.
    root.classList.toggle("following", sign.dataset.state === "live");
  }
});
