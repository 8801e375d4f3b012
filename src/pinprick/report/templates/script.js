"use strict";
const FIRST = 6; // So few cards show at first, so that the figures below stay within reach.
const PAGE = 24;
const one = (selector, root = document) => root.querySelector(selector);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

// A legend entry picks out its curve.
for (const entry of all(".legend li")) {
  const curves = all("[data-curve]", entry.closest(".box"));
  const pick = (on) => curves.forEach((curve) => curve.classList.toggle("faded", on && curve.dataset.curve !== entry.dataset.of));
  for (const event of ["pointerenter", "focus"]) entry.addEventListener(event, () => pick(true));
  for (const event of ["pointerleave", "blur"]) entry.addEventListener(event, () => pick(false));
}

const pattern = one("#pattern");
const showPattern = () => all("[data-pattern]").forEach((part) => (part.hidden = part.dataset.pattern !== pattern.value));
if (pattern) {
  pattern.addEventListener("change", showPattern);
  showPattern();
}

// The gallery.
const grid = one("#cards");
const cards = all(".card", grid);
let matching = [];
let shown = FIRST;

function arrange() {
  const chosen = all("select[data-filter]").filter((select) => select.value);
  const direction = Number(one("#sort").value);
  const sized = (card) => Number(card.dataset.size > 0);
  matching = cards.filter((card) => chosen.every((select) => card.dataset[select.dataset.filter].split(" ").includes(select.value)));
  // A card without a change has no size, and goes last either way.
  if (direction) matching.sort((a, b) => sized(b) - sized(a) || direction * (a.dataset.size - b.dataset.size));
  cards.forEach((card) => (card.hidden = true));
  matching.slice(0, shown).forEach((card) => (card.hidden = false));
  grid.prepend(...matching.slice(0, shown));
  grid.classList.add("ready");
  one("#more").hidden = shown >= matching.length;
  one("#count").textContent = matching.length ? `${Math.min(shown, matching.length)} of ${matching.length} shown` : "Nothing on this page matches";
}

one("#filters").addEventListener("change", () => {
  shown = FIRST;
  arrange();
});
one("#more").addEventListener("click", () => {
  shown += PAGE;
  arrange();
  one("button", matching[shown - PAGE]).focus();
});
arrange();
// Going back to the page restores the selects after this script has run.
addEventListener("pageshow", () => (arrange(), pattern && showPattern()));

// The zoomed view.
const zoom = one("#zoom");
const stage = one("#stage .picture");
let card, view;

function show(index) {
  const figures = all("figure", card);
  view = (index + figures.length) % figures.length;
  const image = one("img", figures[view]);
  stage.replaceChildren(...one(".picture", figures[view]).cloneNode(true).childNodes);
  stage.style.setProperty("--aspect", image.getAttribute("width") / image.getAttribute("height"));
  one("#caption").textContent = image.alt;
  all("#views button").forEach((button, at) => button.setAttribute("aria-pressed", at === view));
}

function enter(next, index) {
  if (!next) return;
  card = next;
  one("#zoom-title").textContent = `${one("h3", card).textContent} · ${card.dataset.name}`;
  one("#views").replaceChildren(
    ...all("figcaption small", card).map((title, at) =>
      Object.assign(document.createElement("button"), { className: "button", textContent: title.textContent, onclick: () => show(at) }),
    ),
  );
  show(Math.min(index, all("figure", card).length - 1));
  if (!zoom.open) zoom.showModal();
  stage.focus();
}

const step = (by) => enter(matching[matching.indexOf(card) + by], view);
grid.addEventListener("click", ({ target }) => {
  const figure = target.closest(".picture")?.closest("figure");
  if (figure) enter(figure.closest(".card"), all("figure", figure.parentNode).indexOf(figure));
});
stage.addEventListener("click", () => show(view === 0 ? 1 : 0));
one("#previous").addEventListener("click", () => step(-1));
one("#next").addEventListener("click", () => step(1));
zoom.addEventListener("click", ({ target }) => target.id === "close" && zoom.close());
zoom.addEventListener("keydown", (event) => {
  const action = { ArrowLeft: () => show(view - 1), ArrowRight: () => show(view + 1), ArrowUp: () => step(-1), ArrowDown: () => step(1) }[event.key];
  if (action) {
    event.preventDefault();
    action();
  }
});
