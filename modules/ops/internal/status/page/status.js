"use strict";
const interval = 2000, patience = 5000;
const $ = (id) => document.getElementById(id);
let answered = new Date(), silence = "", paused = false, timer, latest = 0;
let title = document.title, shownSearch = location.search;
// The last page with no filter, to show if the filter changes after the program has gone.
let wholePage = $("q").value ? "" : document.documentElement.outerHTML;

// Changes only what differs, so that focus, selected text, scrolling and open
// stacks all survive an update.
function morph(old, next) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== next.nodeValue) old.nodeValue = next.nodeValue;
    return;
  }
  // Each panic has a new stack. The one that the reader is selecting stays as it is.
  if (old.matches("pre, .why") && isSelected(old)) return;
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && name !== "tabindex" && !next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  const kept = keyed(old), wanted = keyed(next);
  for (const [key, node] of kept) if (!wanted.has(key)) remove(node);
  let at = old.firstChild;
  for (const [key, node] of wanted) {
    const match = kept.get(key);
    if (match) morph(match, node);
    // Moving a node ends the focus and the selection in it, so the others move around it.
    const stays = match && at && (match === at || isInUse(match) && follows(match, at));
    if (stays) at = match.nextSibling;
    else old.insertBefore(match ?? node, at);
  }
}

const isSelected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);
const isInUse = (node) => node.contains(document.activeElement) || isSelected(node);
const follows = (node, other) => other.compareDocumentPosition(node) & Node.DOCUMENT_POSITION_FOLLOWING;

// If the node has the focus, that passes to its neighbour and not to the top of the page.
function remove(node) {
  if (node.contains(document.activeElement)) {
    const neighbour = node.previousElementSibling ?? node.parentElement;
    if (neighbour.tabIndex < 0) neighbour.tabIndex = -1;
    neighbour.focus({ preventScroll: true });
  }
  node.remove();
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

const parse = (html) => new DOMParser().parseFromString(html, "text/html");

// Returns the page at that address as HTML, or throws the reason why there is none.
async function load(address) {
  let reply, html;
  try {
    reply = await fetch(address, { headers: { Accept: "text/html" }, signal: AbortSignal.timeout(patience) });
    html = await reply.text();
  } catch (error) {
    throw new Error(error.name === "TimeoutError" ? `no answer within ${patience / 1000}s` : "the connection failed");
  }
  if (!reply.ok) throw new Error(`the answer is HTTP ${reply.status}`);
  if (!parse(html).querySelector("main#status[data-live]")) throw new Error("something else answers at this address");
  return html;
}

function show(html) {
  const page = parse(html);
  title = page.title;
  for (const part of page.querySelectorAll("[data-live]")) morph($(part.id), part);
}

async function refresh() {
  clearTimeout(timer);
  const turn = ++latest, address = new URL(location), unfiltered = new URL(location);
  unfiltered.searchParams.delete("q");
  const pages = address.searchParams.has("q") ? [load(address), load(unfiltered)] : [load(address)];
  const results = await Promise.allSettled(pages);
  if (turn !== latest) return;
  wholePage = results.at(-1).value ?? wholePage;
  silence = results[0].reason?.message ?? "";
  if (!silence) {
    answered = new Date();
    shownSearch = address.search;
    show(results[0].value);
  } else if (wholePage && shownSearch !== address.search) {
    show(wholePage); // only the program can apply a new filter
  }
  showConnection();
  if (!paused) timer = setTimeout(refresh, interval);
}

function showConnection() {
  const program = document.body.dataset.program;
  document.title = silence ? `✕ Not answering · ${program}` : paused ? `Paused · ${title}` : title;
  $("silence").hidden = !silence;
  document.body.classList.toggle("silent", !!silence);
  if (!silence) return;
  const seconds = Math.round((new Date() - answered) / 1000);
  const ago = seconds < 120 ? `${seconds}s` : `${Math.floor(seconds / 60)}m`;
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
  showConnection();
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
document.addEventListener("click", (event) => {
  if (!event.target.matches("[data-copy]")) return;
  getSelection().selectAllChildren(event.target.nextElementSibling);
  document.execCommand("copy"); // navigator.clipboard does not exist on a page served over plain HTTP
});
document.addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target === $("q") || $("control").open || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  $("q").focus();
});
// A browser slows the timers of a hidden tab, so what it shows may be a minute old.
document.addEventListener("visibilitychange", () => document.hidden || paused || refresh());
timer = setTimeout(refresh, wholePage ? interval : 0);
