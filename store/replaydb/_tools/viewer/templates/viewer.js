// Pages are whole without this. It adds keys, the episode player, and following a live run.
"use strict";
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];

// Keys

function moveAmong(items, by) {
  const at = items.findIndex((item) => (item.closest("tr, article") ?? item).contains(document.activeElement));
  items[Math.min(Math.max(at < 0 ? 0 : at + by, 0), items.length - 1)]?.focus();
}

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (key === "Enter" && (event.ctrlKey || event.metaKey) && target.form) return target.form.requestSubmit();
  if (key === "Escape") return target.blur();
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input, textarea, select")) return;
  const by = { ArrowLeft: -1, ArrowRight: 1 }[key];
  const scrolls = target.matches(".scroll") && target.scrollWidth > target.clientWidth;
  if (by && target.matches("svg a")) moveAmong(all("a", target.closest("figure")), by);
  else if (by && !scrolls) one(by < 0 ? "[rel=prev][href]" : "[rel=next][href]")?.click();
  else if (key === "j" || key === "k") moveAmong(all("a.row"), key === "j" ? 1 : -1);
  else if (key === "/") one("[name=where], textarea")?.focus();
  else return;
  event.preventDefault();
});

addEventListener("click", (event) => {
  const { target } = event;
  const name = target.closest(".views button");
  if (name) {
    const box = one("textarea");
    box.setRangeText(name.value, box.selectionStart, box.selectionEnd, "end");
    box.focus();
  } else if (!target.closest("a, summary") && getSelection().isCollapsed) {
    target.closest("tr")?.querySelector("a.row")?.click();
  }
});

// The player. It holds a stretch of the episode, and loads another for any step outside that.

function startPlayer(player) {
  const [slider, button, list] = ["input", "button", ".scroll"].map((selector) => one(selector, player));
  const [frames, rows] = [all("[data-step]", player), all("tbody tr", player)];
  let timer;
  const stepOf = (link) => parseInt(new URL(link.getAttribute("href"), location).searchParams.get("step"));
  function address(step) {
    const url = new URL(location);
    url.searchParams.set("step", step);
    url.hash = "";
    return url.href;
  }
  function show(step, mayLoad = true) {
    const at = frames.findIndex((frame) => +frame.dataset.step === step);
    one("output", player).value = step === +slider.max ? "The end" : `Step ${step}`;
    if (at < 0) return mayLoad && location.replace(address(step) + (timer ? "#playing" : ""));
    frames.forEach((frame, n) => (frame.hidden = n !== at));
    rows.forEach((row, n) => row.classList.toggle("current", n === at));
    for (const point of all("svg a")) point.classList.toggle("current", stepOf(point) === step);
    list.scrollTop = rows[at].offsetTop - list.clientHeight / 2;
    slider.value = step;
    for (const [rel, to] of [["prev", step - 1], ["next", step + 1]]) {
      const link = one(`[rel=${rel}]`, player);
      const exists = to >= +slider.min && to <= +slider.max;
      exists ? link.setAttribute("href", address(to)) : link.removeAttribute("href");
      link.ariaDisabled = exists ? null : "true";
    }
    if (!timer && mayLoad) history.replaceState(null, "", address(step));
  }
  function toggle() {
    timer = timer ? clearInterval(timer) : setInterval(advance, 100);
    button.textContent = timer ? "Pause" : "Play";
    show(timer && slider.value === slider.max ? +slider.min : +slider.value);
  }
  function advance() {
    if (slider.value === slider.max) return toggle();
    if (slider.value === frames.at(-1).dataset.step) clearInterval(timer);
    show(+slider.value + 1);
  }
  button.onclick = toggle;
  slider.oninput = () => show(+slider.value, false);
  slider.onchange = () => show(+slider.value);
  addEventListener("click", (event) => {
    const link = event.target.closest("main a[href]");
    if (!link || Number.isNaN(stepOf(link)) || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault();
    show(stepOf(link));
  });
  location.hash === "#playing" ? toggle() : show(+slider.value);
}

// Following. A part is replaced only if it has changed and the reader is not using it.

const drawn = new WeakMap(); // each part as it came, the state of the stores then, and when it is next due

function note(part, source, state) {
  const rest = "fixed" in source.dataset ? Infinity : 100_000 * source.dataset.seconds;
  drawn.set(part, { html: source.innerHTML, state, due: Date.now() + rest });
}

function isInUse(part) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(part, true);
  const isScrolled = all(".listing .scroll", part).some((list) => list.scrollTop > 0);
  return isSelected || part.contains(document.activeElement) || one("tr:hover, svg a:hover", part) || isScrolled;
}

function replace(part, fresh) {
  const scrollers = () => all(".scroll, .fields, .text, .error", part);
  const opened = all("details", part).map((element) => element.open);
  const offsets = scrollers().map((element) => [element.scrollLeft, element.scrollTop]);
  part.replaceChildren(...fresh.childNodes);
  all("details", part).forEach((element, n) => (element.open = opened[n] ?? element.open));
  scrollers().forEach((element, n) => offsets[n] && element.scrollTo(...offsets[n]));
}

async function follow() {
  const main = one("main");
  const parts = all(".part", main);
  const kept = parts.filter((part) => isInUse(part) || drawn.get(part).due > Date.now());
  const isBehind = parts.some((part) => !kept.includes(part) && drawn.get(part).state !== main.dataset.state);
  const headers = { Follow: isBehind ? "behind" : main.dataset.state, Keep: kept.map((part) => part.id).join(" ") };
  const response = await fetch(location.href, { headers, cache: "no-store" });
  if (!response.ok) throw new Error(response.statusText);
  if (response.status === 204) return;
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  if (!one("#end", page) || one("#heading [role=alert]", page) || !one("#following input").checked) return;
  const state = (main.dataset.state = one("main", page).dataset.state);
  let part;
  for (const fresh of all(".part", page)) {
    const [before, old] = [part, parts.find((each) => each.id === fresh.id)];
    part = old ?? fresh.cloneNode();
    if (!old) before.after(part);
    if (!fresh.dataset.seconds || isInUse(part)) continue;
    const hasChanged = fresh.innerHTML !== drawn.get(part)?.html;
    const isGone = old && one("[role=alert]", fresh); // as when a group has been consumed, which may still be read
    note(part, fresh, state);
    if (hasChanged && !isGone) replace(part, fresh);
  }
  parts.filter((each) => !page.getElementById(each.id) && !isInUse(each)).forEach((each) => each.remove());
}

addEventListener("DOMContentLoaded", () => {
  all(".part").forEach((part) => note(part, part, one("main").dataset.state));
  all(".player").forEach(startPlayer);
  const [label, box, words] = ["", " input", " span"].map((selector) => one(`#following${selector}`));
  box.checked = sessionStorage.paused !== "true";
  box.onchange = () => (sessionStorage.paused = !box.checked);
  (async function again(delay) {
    label.hidden = one("main").dataset.state !== "live" && box.checked && words.textContent === "Follow";
    await new Promise((resolve) => setTimeout(resolve, delay));
    if (box.checked && !document.hidden && location.pathname !== "/sql") {
      words.textContent = await follow().then(() => "Follow", () => "Follow (the viewer does not answer)");
    }
    again(2000);
  })(1000);
});
