
// Finds text in a session, in closed rows too, and opens the one that it moves to.
ready(() => {
  const input = $(".find");
  if (!input) return;
  const MOST = 2000;
  let found = [];
  let at = 0;

  function search() {
    found = [];
    const pattern = new RegExp(input.value.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "giu");
    const texts = document.createTreeWalker($("#rows"), NodeFilter.SHOW_TEXT);
    while (input.value && found.length < MOST && texts.nextNode()) {
      const node = texts.currentNode;
      for (const match of node.data.matchAll(pattern)) {
        const range = new Range();
        range.setStart(node, match.index);
        range.setEnd(node, match.index + match[0].length);
        if (found.push(range) === MOST) break;
      }
    }
    CSS.highlights?.set("found", new Highlight(...found));
  }

  function show(index) {
    at = (index + found.length) % found.length || 0;
    $(".found").textContent = input.value && (found.length ? `${at + 1}/${found.length}${found.length < MOST ? "" : "+"}` : "none");
    CSS.highlights?.set("current", new Highlight(...found.slice(at, at + 1)));
    if (!found.length) return;
    const holder = found[at].startContainer.parentElement;
    reveal(holder);
    const top = () => found[at].getBoundingClientRect().top;
    const box = holder.closest("pre, .fields");
    box?.scrollBy(0, top() - box.getBoundingClientRect().top - box.clientHeight / 2);
    scrollBy(0, top() - innerHeight / 2);
  }

  let typing;
  input.addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(() => (search(), show(0)), 200);
  });
  input.addEventListener("keydown", ({ key, shiftKey }) => {
    if (key !== "Enter") return;
    clearTimeout(typing);
    const step = found.length && found[0].toString().toLowerCase() === input.value.toLowerCase() ? (shiftKey ? -1 : 1) : -at;
    search();
    show(at + step);
  });

  // A search result names the words, and the message from which to look for them.
  input.value = new URLSearchParams(location.search).get("find") ?? "";
  if (!input.value) return;
  search();
  const linked = document.getElementById(location.hash.slice(1));
  show(linked ? Math.max(0, found.findIndex((range) => range.comparePoint(linked, 0) < 0)) : 0);
});
