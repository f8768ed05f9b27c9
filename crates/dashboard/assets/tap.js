// Reads a tap into the table. All that comes from traffic is set as text.
"use strict";
{
  const MAX_ROWS = 500;
  const byId = (id) => document.getElementById(id);
  const [tap, ended, pause] = ["tap", "ended", "pause"].map(byId);
  const rows = tap.querySelector("tbody");
  const clock = new Intl.DateTimeFormat(undefined, {
    hour: "2-digit",
    minute: "2-digit",
    second: "2-digit",
    fractionalSecondDigits: 3,
    hourCycle: "h23",
  });
  const DISCONNECTED = {
    title: "The dashboard cannot be reached",
    advice: "If it was stopped, start it and open its new link. Behind a login, reload to sign in again.",
  };

  // The newest requests that are not in the table yet.
  let waiting = [];
  let [seen, dropped, pods, unheard] = [0, 0, 0, 0];
  let connection;

  function setState(state) {
    tap.dataset.state = state;
    pause.textContent = state === "paused" ? "Resume" : "Pause";
    pause.disabled = state === "ended" || state === "connecting";
    byId("state").textContent = {
      connecting: "Connecting",
      live: pods ? `Tapping ${pods} pod${pods === 1 ? "" : "s"}` : "Waiting for a pod with a proxy",
      paused: `Paused. The newest ${MAX_ROWS} are kept`,
      ended: "Ended",
    }[state] + (unheard && state === "live" ? `. Partial: ${unheard} not heard` : "");
    paint();
  }

  function row(request) {
    const line = document.createElement("tr");
    const cell = (text, cellClass, textClass = "") => {
      const span = Object.assign(document.createElement("span"), { className: textClass });
      span.textContent = text;
      Object.assign(line.insertCell(), { className: cellClass }).append(span);
      return span;
    };
    cell(clock.format(request.time), "quiet");
    cell(request.direction, "quiet");
    cell(request.client, "");
    cell(request.server, "");
    cell(request.security, "", `badge ${request.security.toLowerCase()}`);
    cell(request.method, "method");
    cell(request.path || request.authority, "path").title = request.authority + request.path;
    if (request.traceId) {
      const trace = Object.assign(document.createElement("div"), { className: "trace quiet", title: "The trace's ID" });
      trace.textContent = request.traceId;
      line.lastElementChild.append(trace);
    }
    cell([request.status, request.refusal].filter(Boolean).join(" · "), "figure", `mark ${request.success ? "good" : "bad"}`);
    cell(request.latency, "figure");
    return line;
  }

  function paint() {
    byId("seen").textContent = seen;
    byId("dropped").textContent = dropped;
    byId("dropped").classList.toggle("lossy", dropped > 0);
    if (tap.dataset.state !== "paused") {
      rows.prepend(...waiting.splice(0).reverse().map(row));
      while (rows.childElementCount > MAX_ROWS) rows.lastElementChild.remove();
    }
    byId("waiting").hidden = rows.childElementCount > 0 || tap.dataset.state !== "live";
  }

  function end({ title, advice, command }) {
    ended.querySelector("strong").textContent = `The tap has ended. ${title}.`;
    ended.querySelector("p").textContent = advice;
    Object.assign(ended.querySelector("pre"), { textContent: command ?? "", hidden: !command });
    ended.hidden = false;
    setState("ended");
  }

  function receive(event) {
    if (event.type === "started") {
      [pods, unheard] = [event.pods, 0];
      setState("live");
    } else if (event.type === "unheard") {
      unheard = event.pods;
      setState(tap.dataset.state);
    } else if (event.type === "request") {
      seen += 1;
      if (waiting.push(event) > MAX_ROWS) waiting.shift();
    } else if (event.type === "dropped") {
      dropped += event.count;
    } else if (event.type === "ended") {
      end(event);
    }
  }

  // EventSource would hide why a tap was refused, and open it again unasked.
  async function read(signal) {
    const response = await fetch(tap.dataset.source + location.search, { signal });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let rest = "";
    for (let chunk; !(chunk = await reader.read()).done; ) {
      const lines = (rest + chunk.value).split("\n");
      rest = lines.pop();
      for (const line of lines) if (line.startsWith("data: ")) receive(JSON.parse(line.slice(6)));
      paint();
    }
  }

  function start() {
    const { signal } = (connection = new AbortController());
    const finish = () => signal.aborted || tap.dataset.state === "ended" || end(DISCONNECTED);
    ended.hidden = true;
    setState("connecting");
    read(signal).then(finish, finish);
  }

  pause.addEventListener("click", () => setState(tap.dataset.state === "paused" ? "live" : "paused"));
  byId("again").addEventListener("click", () => {
    byId("clear").focus();
    start();
  });
  byId("clear").addEventListener("click", () => {
    [waiting, seen, dropped] = [[], 0, 0];
    rows.replaceChildren();
    paint();
  });
  // A page that is kept for the Back button must not hold its tap.
  addEventListener("pagehide", () => connection?.abort());
  addEventListener("pageshow", start);
}
