"use strict";
const interval = 2000, patience = 5000;
const $ = (id) => document.getElementById(id);
let answered = new Date(), silence = "", paused = false, timer, latest = 0;

// Changes only what differs, so that focus, selected text, scrolling and open
// stacks all survive an update.
function morph(old, next) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== next.nodeValue) old.nodeValue = next.nodeValue;
    return;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const kept = keyed(old), wanted = keyed(next);
  for (const [key, node] of kept) if (!wanted.has(key)) node.remove();
  let at = old.firstChild;
  for (const [key, node] of wanted) {
    const match = kept.get(key);
    if (match) morph(match, node);
    if (match && match === at) at = at.nextSibling;
    else old.insertBefore(match ?? node, at);
  }
}

function keyed(parent) {
  const nodes = new Map(), seen = new Map();
  for (const node of parent.childNodes) {
    const key = node.nodeName + " " + (node.id || node.dataset?.key || "");
    seen.set(key, (seen.get(key) ?? 0) + 1);
    nodes.set(seen.get(key) + " " + key, node);
  }
  return nodes;
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  let page, failure;
  try {
    const reply = await fetch(location.href, { headers: { Accept: "text/html" }, signal: AbortSignal.timeout(patience) });
    page = new DOMParser().parseFromString(await reply.text(), "text/html");
    if (!reply.ok) failure = `the answer is HTTP ${reply.status}`;
    else if (!page.querySelector("main#status[data-live]")) failure = "something else answers at this address";
  } catch (error) {
    failure = error.name === "TimeoutError" ? `no answer within ${patience / 1000}s` : "the connection failed";
  }
  if (turn !== latest) return;
  silence = failure ?? "";
  if (!failure) {
    answered = new Date();
    document.title = page.title;
    for (const part of page.querySelectorAll("[data-live]")) morph($(part.id), part);
  }
  showSilence();
  if (!paused) timer = setTimeout(refresh, interval);
}

function showSilence() {
  $("silence").hidden = !silence;
  document.body.classList.toggle("silent", !!silence);
  if (!silence) return;
  const seconds = Math.round((new Date() - answered) / 1000);
  const ago = seconds < 120 ? `${seconds}s` : `${Math.floor(seconds / 60)}m`;
  document.title = `✕ Not answering · ${document.body.dataset.program}`;
  $("silence-detail").textContent =
    `Last heard from ${ago} ago: ${silence}. Below is what it said then.${paused ? "" : " Still trying."}`;
}

function select() {
  const query = new URLSearchParams();
  if ($("q").value) query.set("q", $("q").value);
  if ($("all").checked) query.set("all", "");
  const url = new URL(location);
  url.search = query;
  history.replaceState(null, "", url);
  refresh();
}

$("pause").hidden = false;
$("pause").addEventListener("click", () => {
  paused = document.body.classList.toggle("paused");
  $("pause").textContent = paused ? "Resume" : "Pause";
  clearTimeout(timer);
  latest++;
  if (!paused) refresh();
});
document.forms[0].addEventListener("input", select);
document.forms[0].addEventListener("submit", (event) => event.preventDefault());
document.addEventListener("click", (event) => {
  if (!event.target.matches("[data-all]")) return;
  event.preventDefault();
  $("all").checked = true;
  select();
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === $("q") || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  $("q").focus();
});
// A browser slows the timers of a hidden tab, so what it shows may be a minute old.
document.addEventListener("visibilitychange", () => document.hidden || paused || refresh());
timer = setTimeout(refresh, interval);
