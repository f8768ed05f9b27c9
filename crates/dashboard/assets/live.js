// Keeps a page up to date by fetching it again, and reads out the points of its charts.
"use strict";
{
  const TIME_LIMIT_MS = 60_000;
  const main = document.getElementById("main");
  const live = document.getElementById("live");
  let timer;
  let isFetching = false;

  // Changes only what differs, so that focus, selection and scrolling stay where they are.
  // An element with `data-own` belongs to this script.
  function morph(old, fresh) {
    if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
    if (old.nodeType === Node.TEXT_NODE) {
      if (old.data !== fresh.data) old.data = fresh.data;
      return;
    }
    if (old.hasAttribute("data-own") && fresh.hasAttribute("data-own")) return;
    for (const name of old.getAttributeNames()) {
      if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    }
    const [had, wanted] = [[...old.childNodes], [...fresh.childNodes]];
    wanted.forEach((child, index) => (had[index] ? morph(had[index], child) : old.append(child)));
    had.slice(wanted.length).forEach((child) => child.remove());
  }

  const isLive = () => live?.getAttribute("aria-pressed") === "true" && !document.hidden;

  function schedule() {
    clearTimeout(timer);
    if (isLive()) timer = setTimeout(refresh, main.dataset.refresh * 1000);
  }

  // Unlike fetch, this parses a document with no string ever being treated as markup.
  function refresh() {
    if (isFetching || !isLive()) return;
    isFetching = true;
    const request = new XMLHttpRequest();
    request.open("GET", location.pathname + location.search);
    request.responseType = "document";
    request.timeout = TIME_LIMIT_MS;
    request.addEventListener("loadend", () => {
      isFetching = false;
      show(request.response);
      schedule();
    });
    request.send();
  }

  function show(page) {
    const fresh = page?.querySelector("main#main:has(.content, .problem)");
    document.getElementById("offline").hidden = Boolean(fresh);
    document.body.classList.toggle("stale", !fresh);
    if (!fresh) return;
    // It has become a page that is not live, such as the one that asks to sign in.
    if (!fresh.dataset.refresh) return location.reload();
    document.title = page.title;
    morph(main, fresh);
    for (const plot of main.querySelectorAll(".plot")) pick(plot, picked.get(plot));
  }

  live?.addEventListener("click", () => {
    const wasOn = live.getAttribute("aria-pressed") === "true";
    live.setAttribute("aria-pressed", !wasOn);
    clearTimeout(timer);
    refresh();
  });
  document.addEventListener("visibilitychange", refresh);
  schedule();

  const picked = new WeakMap();
  const slotsOf = (plot) => [...plot.querySelectorAll(".slot")];

  function pick(plot, index) {
    const slots = slotsOf(plot);
    picked.set(plot, index);
    slots.forEach((slot, at) => slot.classList.toggle("picked", at === index));
    plot.querySelector(".reading").textContent = slots[index]?.dataset.reading ?? "";
  }

  function onPlot(type, choose) {
    main.addEventListener(type, (event) => {
      const plot = event.target.closest(".plot");
      if (plot) pick(plot, choose(event, slotsOf(plot), picked.get(plot)));
    });
  }

  onPlot("pointerover", (event, slots) => slots.indexOf(event.target.closest(".slot")));
  onPlot("pointerout", () => undefined);
  onPlot("focusin", (_, slots, at) => at ?? slots.length - 1);
  onPlot("focusout", () => undefined);
  onPlot("keydown", (event, slots, at = slots.length - 1) => {
    const last = slots.length - 1;
    const next = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: last }[event.key];
    if (next === undefined || event.altKey || event.metaKey) return at;
    event.preventDefault();
    return Math.max(0, Math.min(last, next));
  });
}
