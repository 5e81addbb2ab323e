"use strict";
// Keys, buttons and charts. Every page can be read without any of this.
const $ = (selector, root = document) => root.querySelector(selector);
const $$ = (selector, root = document) => [...root.querySelectorAll(selector)];
const root = document.documentElement;
const ready = (start) => document.addEventListener("DOMContentLoaded", start);

// Storage throws where a browser blocks it, as some do for files.
function remembered(name, value) {
  try {
    if (value) localStorage.setItem(name, value);
    return localStorage.getItem(name) ?? "";
  } catch {
    return value ?? "";
  }
}
root.dataset.theme = remembered("retold-theme");

function reveal(element) {
  for (let at = element; at; at = at.parentElement) {
    if (at.matches("details > .body")) at.parentElement.open = true;
    if (at.matches(".long")) at.lastElementChild.open = true;
    if (at.matches(".step") && root.matches(".conversation")) actions.conversation();
  }
}

// Moves to the next match after the row in hand, or after the top of the window.
function move(selector, step) {
  const top = (element) => element.getBoundingClientRect().top;
  const held = document.activeElement.closest(".row, .entry");
  const edge = parseFloat(getComputedStyle(root).scrollPaddingTop);
  const from = held && top(held) > 0 && top(held) < innerHeight ? top(held) : edge - step * 2;
  const shown = $$(selector).filter((row) => row.checkVisibility());
  const next = step > 0 ? shown.find((row) => top(row) > from + 1) : shown.findLast((row) => top(row) < from - 1);
  if (!next) return;
  if (next.tabIndex < 0) next.tabIndex = -1;
  next.focus({ preventScroll: true });
  next.scrollIntoView({ block: next.matches(".run") || next.offsetHeight > innerHeight / 2 ? "start" : "nearest" });
}

function press(action, on) {
  $(`[data-action=${action}]`)?.setAttribute("aria-pressed", on);
}

const actions = {
  theme() {
    const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
    root.dataset.theme = remembered("retold-theme", dark ? "light" : "dark");
  },
  keys: () => ($("dialog").open ? $("dialog").close() : $("dialog").showModal()),
  end: () => scrollTo(0, root.scrollHeight),
  conversation: () => press("conversation", root.classList.toggle("conversation")),
  open() {
    const open = root.classList.toggle("opened");
    for (const details of $$("details:is(.line, .more)")) details.open = open;
    press("open", open);
  },
};

const keys = {
  j: () => move(".row:not(.run), .entry", 1),
  k: () => move(".row:not(.run), .entry", -1),
  n: () => move(".row.run", 1),
  p: () => move(".row.run", -1),
  e: () => move(".row:has(> .error), .row.error, .entry[data-status=failed]", 1),
  o: actions.open,
  c: actions.conversation,
  t: actions.theme,
  "?": actions.keys,
  "/": () => $("input[type=search]")?.select(),
};

addEventListener("keydown", (event) => {
  const { target, key } = event;
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (target.matches("input, select")) {
    if (key === "Escape") target.blur();
  } else if (key === "Enter" && target.matches("div.row, div.entry")) {
    $("summary", target)?.click();
  } else if (Object.hasOwn(keys, key)) {
    event.preventDefault();
    keys[key]();
  }
});

// Marks the chart's point under the pointer, and gives its address.
function point(svg, event) {
  const box = svg.getBoundingClientRect();
  const at = Math.floor(((event.clientX - box.left) / box.width) * svg.viewBox.baseVal.width);
  const [tip, href] = (event.type !== "pointerout" && JSON.parse(svg.dataset.points)[at]) || [];
  const output = $("output", svg.parentElement);
  output.textContent = tip ?? output.dataset.rest;
  svg.firstChild.setAttribute("x", at);
  svg.firstChild.setAttribute("width", tip ? 1 : 0);
  return href;
}

for (const type of ["pointermove", "pointerout", "click"]) {
  addEventListener(type, (event) => {
    const svg = event.target.closest?.("svg[data-points]");
    const href = svg && point(svg, event);
    if (href && type === "click") location.href = href;
  });
}

addEventListener("click", ({ target }) => {
  const action = target.closest("[data-action]")?.dataset.action;
  if (action) actions[action]();
  else if (target.matches("img.media")) target.classList.toggle("zoomed");
  else if (target.matches("dialog")) target.close();
});
addEventListener("change", ({ target }) => target.matches("select") && target.form.submit());

function showLinked() {
  const linked = document.getElementById(location.hash.slice(1))?.closest(".row, .entry");
  if (!linked) return;
  reveal(linked);
  const details = $(":scope > details", linked);
  if (details) details.open = true;
  linked.tabIndex = -1;
  linked.focus({ preventScroll: true });
  linked.scrollIntoView();
}
addEventListener("hashchange", showLinked);
// After a reload the browser puts the reader back where they were.
ready(() => performance.getEntriesByType("navigation")[0]?.type === "navigate" && showLinked());

// The list of runs shows the one being read.
addEventListener("scroll", () => {
  const links = $$("#runs a");
  const passed = (link) => document.getElementById(link.hash.slice(1))?.getBoundingClientRect().top < innerHeight / 3;
  const current = links.findLast(passed) ?? links[0];
  if (!current || current.ariaCurrent) return;
  $("#runs [aria-current]")?.removeAttribute("aria-current");
  current.ariaCurrent = "true";
  const nav = current.parentElement;
  nav.scrollTop = Math.min(current.offsetTop - 40, Math.max(nav.scrollTop, current.offsetTop + 120 - nav.clientHeight));
}, { passive: true });
