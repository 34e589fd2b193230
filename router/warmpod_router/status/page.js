// Names come from pods and clients. They reach the page only as text nodes and attribute values, never as markup.
const POLL_MS = 2000;
const NONE = "\u2013";
const ACCOUNT = [
  ["cached", "Cached", "warm", "Found on the chosen pod."],
  ["passed_over", "Passed over", "amber", "Cached on a busier pod."],
  ["evicted", "Evicted", "violet", "Seen before, no longer cached."],
  ["never_seen", "Never seen", "slate", "New text. No cache could help."],
  ["not_scorable", "Not scorable", "grey", "Routed by load alone."],
];
// Worst first, which is the order of the table.
const STATES = {
  down: ["bad", "It fails its health checks, and gets no requests."],
  starting: ["dim", "Its first health check has not ended."],
  recovering: ["warn", "Missed events are being fetched."],
  partial: ["warn", "What the index lists is there, and more may be."],
  unknown: ["dim", "The indexer says nothing about it."],
  estimated: ["dim", "It publishes no events. Its cache is guessed from what was routed to it."],
  exact: ["good", "Every event since its cache was empty has been applied."],
};

const view = { status: null, window: 120, paused: false, sort: 1, descending: false, pods: 16, decisions: 8, hover: {} };
const $ = (selector, root = document) => root.querySelector(selector);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "color") node.style.setProperty("--color", `var(--${value})`);
    else if (name === "style") Object.assign(node.style, value);
    else if (value != null) node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child != null && child !== false));
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const span = (kind, text, title) => html("span", { class: kind, title }, text);
const key = (color) => html("span", { class: "key", color });

const orNone = (format) => (value, ...rest) => (value == null ? NONE : format(value, ...rest));
const count = orNone((value) => value.toLocaleString("en"));
const short = orNone(new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 }).format);
const percent = orNone((value, digits = 0) => `${(100 * value).toFixed(digits)}%`);
const seconds = orNone((value) => (value < 0.9995 ? `${short(Math.round(value * 1e4) / 10)} ms` : `${short(value)} s`));
const clock = (time) => new Date(time * 1000).toLocaleTimeString("en-GB");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const target = (row) => (row.rank ? `${row.pod} #${row.rank}` : row.pod);

function duration(value) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([size]) => value >= 2 * size) ?? [1, "s"];
  return `${Math.floor(value / size)} ${unit}`;
}

function meter(share, color, label, title) {
  const bar = html("div", { color, style: { width: percent(Math.min(share, 1), 1) } });
  return html("div", { class: "meter", title }, html("div", { class: "track" }, bar), html("span", {}, ...label));
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * power >= value * 0.999);
}

// Each of `series` is { name, color, values }, with null where a step had no requests.
function drawChart(card, { series, format, top, bars }) {
  const { now, window: length, steps } = view.status;
  const box = $(".chart", card), width = Math.max(box.clientWidth, 120), height = box.clientHeight;
  const left = 46, floor = height - 18, pitch = (width - left) / steps.length;
  top ??= roundUp(Math.max(...series.flatMap((line) => line.values)) || 1);
  const x = (index) => left + (index + 0.5) * pitch, y = (value) => floor - ((floor - 6) * value) / top;
  const plot = svg("svg", { width, height, role: "img", "aria-label": `${$("h2", card).textContent} over time` });
  for (const level of [0, top / 2, top]) {
    plot.append(svg("line", { x1: left, x2: width, y1: y(level), y2: y(level) }));
    plot.append(svg("text", { x: left - 7, y: y(level) + 4, "text-anchor": "end" }, level ? format(level) : "0"));
  }
  plot.append(svg("text", { x: left, y: height }, `${duration(length)} ago`));
  plot.append(svg("text", { x: width, y: height, "text-anchor": "end" }, "now"));
  for (const { color, values, area } of series) {
    const points = values.flatMap((value, index) => (value == null ? [] : [[x(index), y(value)]]));
    if (bars) {
      const bar = ([at, peak]) => ({ x: at - pitch * 0.36, y: peak, width: pitch * 0.72, height: floor - peak, color });
      plot.append(...points.filter(([, peak]) => peak < floor).map((point) => svg("rect", bar(point))));
      continue;
    }
    // A line steps over a few empty steps, and breaks at a longer silence.
    const runs = [];
    points.forEach((point, n) => (n && point[0] - points[n - 1][0] < 4.5 * pitch ? runs.at(-1).push(point) : runs.push([point])));
    for (const run of runs) {
      const [first, last] = [run[0], run.at(-1)];
      if (area) plot.append(svg("path", { class: "area", color, d: `M${first[0]},${floor}L${run.join("L")}V${floor}` }));
      plot.append(svg("path", { class: "stroke", color, d: `M${run.join("L")}` }));
      if (run.length === 1 || run === runs.at(-1)) plot.append(svg("circle", { cx: last[0], cy: last[1], r: 3, color }));
    }
  }
  box.replaceChildren(plot);
  const index = Math.floor((view.hover[card.id] - left) / pitch);
  if (!(index >= 0 && index < steps.length)) return;
  plot.append(svg("line", { class: "cursor", x1: x(index), x2: x(index), y1: 0, y2: floor }));
  const side = x(index) > width / 2 ? { right: `${width - x(index) + 8}px` } : { left: `${x(index) + 8}px` };
  const lines = series.map((line) => html("div", {}, key(line.color), `${line.name} ${format(line.values[index])}`));
  const time = clock(now - ((steps.length - 1 - index) * length) / steps.length);
  box.append(html("div", { class: "tip", style: side }, span("dim", time), ...lines));
}

function showCharts() {
  const { totals, steps, window: length, uptime, last_step_seconds: lastStep } = view.status;
  const column = (name) => steps.map((step) => step[name]), step = length / steps.length;
  const rates = (name) => column(name).map((value, n) => value / (n < steps.length - 1 ? step : Math.max(lastStep, 1)));
  const headline = (card, value, label, ...aside) =>
    $(".figure", card).replaceChildren(html("b", {}, value), html("span", {}, ...label), html("span", { class: "aside" }, ...aside));
  const [hits, latency, traffic] = ["#hit-rate", "#latency", "#traffic"].map((id) => $(id));

  const accuracy = `${percent(Math.floor((1000 * totals.exact) / totals.checked) / 1000, 1)} predicted exactly`;
  const basis = `${count(totals.exact)} of ${plural(totals.checked, "answer")} reported the predicted cached_tokens`;
  headline(hits, percent(totals.hit_rate, 1), ["of tokens"], totals.checked ? span("", accuracy, basis) : "");
  drawChart(hits, { series: [{ name: "hit rate", color: "warm", values: column("hit_rate"), area: true }], format: percent, top: 1 });

  headline(latency, seconds(totals.first_byte_p50), [key("blue"), "median"], key("slate"), `p95 ${seconds(totals.first_byte_p95)}`);
  const quantiles = [
    { name: "p95", color: "slate", values: column("first_byte_p95") },
    { name: "median", color: "blue", values: column("first_byte_p50"), area: true },
  ];
  drawChart(latency, { series: quantiles, format: seconds });

  const rate = totals.requests / Math.max(1, Math.min(length - step + lastStep, uptime));
  const failures = span(totals.errors ? "bad" : "", `${count(totals.errors)} failed`, "Answered with 429 or 5xx");
  headline(traffic, short(rate), ["a second"], `${count(totals.requests)} in all, `, failures);
  const bars = [{ name: "all", color: "slate", values: rates("requests") }, { name: "failed", color: "bad", values: rates("errors") }];
  drawChart(traffic, { series: bars, format: (value) => `${short(value)}/s`, bars: true });
}

function showAccount() {
  const account = view.status.token_account, total = ACCOUNT.reduce((sum, [name]) => sum + account[name], 0);
  $("#account .title .dim").textContent = `${short(total)} tokens since the router started`;
  const parts = ACCOUNT.filter(([name]) => account[name]);
  $("#account .stack").replaceChildren(
    ...parts.map(([name, title, color]) => html("div", { color, title, style: { flex: `${(100 * account[name]) / total} 0 0` } })),
  );
  $("#account dl").replaceChildren(...ACCOUNT.map(([name, title, color, meaning]) => {
    const amount = html("dd", {}, html("b", {}, percent(total ? account[name] / total : null, 1)), short(account[name]));
    return html("div", {}, html("dt", {}, key(color), title), amount, html("dd", {}, meaning));
  }));
}

const stateOf = (pod) => (pod.healthy === false ? (pod.problem ? "down" : "starting") : (pod.state ?? "unknown"));
const pill = (state, text = state) => span(`pill ${STATES[state][0]}`, text, STATES[state][1]);
const fillOf = (pod) => (pod.cached_tokens != null && pod.cache_tokens ? Math.min(1, pod.cached_tokens / pod.cache_tokens) : null);

function modelsCell(pod) {
  if (pod.problem) return span("clip bad", pod.problem, pod.problem);
  const notes = [pod.adapters.length && `+ ${plural(pod.adapters.length, "adapter")}`, pod.healthy == null && "(events only)"];
  const title = [...pod.models, ...pod.adapters].join("\n");
  return html("span", { title }, span("clip", pod.models[0] ?? NONE), span("dim", ` ${notes.filter(Boolean).join(" ")}`));
}

function fillCell(pod) {
  if (fillOf(pod) == null) return span("dim", pod.cached_tokens == null ? NONE : `${short(pod.cached_tokens)} tokens`);
  const title = `${count(pod.cached_tokens)} tokens in the index`;
  return meter(fillOf(pod), "warm", [percent(fillOf(pod)), span("dim", ` of ${short(pod.cache_tokens)}`)], title);
}

const POD_COLUMNS = [
  { name: "Pod", value: target, cell: (pod) => span("mono clip", target(pod), target(pod)) },
  { name: "State", value: (pod) => Object.keys(STATES).indexOf(stateOf(pod)), cell: (pod) => pill(stateOf(pod)) },
  { name: "Model", value: (pod) => pod.models[0] ?? "", cell: modelsCell },
  { name: "In flight", number: true, value: (pod) => pod.in_flight, help: "Requests from this router" },
  { name: "Waiting", number: true, value: (pod) => pod.waiting, help: "Requests in the engine's own queue" },
  { name: "Cache in use", value: (pod) => pod.kv_usage, help: "Held by running requests",
    cell: (pod) => (pod.kv_usage == null ? span("dim", NONE) : meter(pod.kv_usage, "blue", [percent(pod.kv_usage)])) },
  { name: "Cache fill", value: fillOf, cell: fillCell, help: "Held by prefixes that can give a hit" },
  { name: "Requests", number: true, value: (pod) => pod.requests, help: "Since the router started" },
  { name: "Hit rate", number: true, value: (pod) => pod.hit_rate, cell: (pod) => percent(pod.hit_rate), help: "Since the router started" },
];

function hitCell(row) {
  if (!row.pod || !row.prompt_tokens) return span("dim", NONE);
  const share = Math.min(1, (row.cached_tokens ?? row.predicted_tokens) / row.prompt_tokens);
  return meter(share, "warm", [percent(share)]);
}

const DECISION_COLUMNS = [
  { name: "Ended", cell: (row) => span("dim", clock(row.ended_at)) },
  { name: "Request", cell: (row) => span("mono dim", row.request_id.length > 9 ? `\u2026${row.request_id.slice(-8)}` : row.request_id, row.request_id) },
  { name: "Model", cell: (row) => span("clip", row.model ?? NONE, row.model) },
  { name: "Pod", cell: (row) => (row.pod ? span("mono", target(row)) : span("dim", "none")) },
  { name: "Prompt", number: true, value: (row) => row.prompt_tokens || null, help: "Tokens" },
  { name: "Predicted", number: true, value: (row) => (row.pod ? row.predicted_tokens : null), help: "Cached tokens, as the router expected" },
  { name: "Reported", number: true, help: "Cached tokens, as the engine answered",
    cell: (row) => span([null, row.predicted_tokens].includes(row.cached_tokens) ? "" : "warn", count(row.cached_tokens)) },
  { name: "Hit", cell: hitCell },
  { name: "First byte", number: true, cell: (row) => seconds(row.first_byte_seconds) },
  { name: "Total", number: true, cell: (row) => seconds(row.seconds) },
  { name: "Status", number: true, cell: (row) => span(row.status < 400 ? "dim" : row.status < 500 ? "warn" : "bad", String(row.status)) },
];

function showRows(id, columns, rows, emptyText) {
  const cell = (column, row) => html("td", { class: column.number && "number" }, column.cell?.(row) ?? count(column.value(row)));
  const shown = rows.slice(0, view[id]).map((row) => html("tr", {}, ...columns.map((column) => cell(column, row))));
  if (!rows.length) shown.push(html("tr", {}, html("td", { class: "empty", colspan: columns.length }, emptyText)));
  $(`#${id} tbody`).replaceChildren(...shown);
  Object.assign($(`#${id} .more`), { hidden: rows.length <= view[id], textContent: `Show more (${count(rows.length - view[id])} left)` });
}

const collate = new Intl.Collator("en", { numeric: true }).compare;

function showPods() {
  const { pods } = view.status, words = $("#filter").value.toLowerCase().split(/\s+/);
  const counts = Object.keys(STATES).map((state) => [state, pods.filter((pod) => stateOf(pod) === state).length]);
  $("#pod-counts").replaceChildren(...counts.reverse().filter(([, n]) => n).map(([state, n]) => pill(state, `${count(n)} ${state}`)));
  const text = (pod) => [target(pod), stateOf(pod), ...pod.models, ...pod.adapters].join(" ").toLowerCase();
  const { value } = POD_COLUMNS[view.sort], direction = view.descending ? -1 : 1;
  const compare = (a, b) => (typeof a === "string" ? collate(a, b) : (a ?? -1) - (b ?? -1));
  const rows = pods.filter((pod) => words.every((word) => text(pod).includes(word)));
  rows.sort((a, b) => direction * compare(value(a), value(b)) || collate(target(a), target(b)));
  [...$("#pods thead tr").children].forEach((header, index) => {
    header.ariaSort = index === view.sort ? (view.descending ? "descending" : "ascending") : null;
  });
  showRows("pods", POD_COLUMNS, rows, pods.length ? "No pod matches the filter." : "No pods yet. Name some with --pod, --selector or --dns.");
}

function show() {
  if (!view.status) return;
  const { policy, uptime, version, decisions } = view.status;
  $("#about").textContent = `${policy} policy \u00b7 up ${duration(uptime)} \u00b7 v${version}`;
  showCharts();
  showAccount();
  showPods();
  showRows("decisions", DECISION_COLUMNS, decisions, "No requests yet.");
}

function showLink(problem, offline = false) {
  Object.assign($("#notice"), { hidden: !problem, textContent: problem ?? "" });
  $("main").classList.toggle("stale", offline);
  const [textContent, className] = view.paused ? ["Paused", "dim"] : offline ? ["Offline", "bad"] : ["Live", "good"];
  Object.assign($("#live"), { textContent, className });
}

function askForToken(needed) {
  $("#login").hidden = !needed;
  $("main").hidden = $("#controls").hidden = needed;
  if (!needed) return;
  showLink(null);
  $("#login-error").textContent = sessionStorage.getItem("token") ? "The router refused that token." : "";
  sessionStorage.removeItem("token");
  $("#token").focus();
}

let timer, latest;
async function poll() {
  clearTimeout(timer);
  const mine = (latest = Symbol()), token = sessionStorage.getItem("token");
  let status, failure;
  try {
    const headers = token ? { Authorization: `Bearer ${token.replace(/[^ -~]/g, "?")}` } : {};
    // A path alone would fail on a page that was opened with a user name in its URL.
    const url = new URL(`v1/status?window=${view.window}`, location.origin + location.pathname);
    const answer = await fetch(url, { headers, signal: AbortSignal.timeout(10000) });
    if (answer.ok) status = await answer.json();
    else failure = answer.status;
  } catch {
    failure = "nothing";
  }
  if (mine !== latest) return;
  if (failure === 401) return askForToken(true);
  if (!view.paused && !document.hidden) timer = setTimeout(poll, POLL_MS);
  if (failure) {
    const age = view.status ? ` These figures are from ${clock(view.status.now)}.` : "";
    return showLink(`The router answers ${failure}.${age}`, true);
  }
  view.status = status;
  askForToken(false);
  showLink(status.indexer_problem && `Requests are routed without the index: ${status.indexer_problem}`);
  show();
}

for (const [id, columns] of [["pods", POD_COLUMNS], ["decisions", DECISION_COLUMNS]]) {
  $(`#${id} thead tr`).append(...columns.map((column, index) => {
    const label = id === "pods" ? html("button", {}, column.name) : span("", column.name);
    if (id === "pods") label.onclick = () => {
      Object.assign(view, { sort: index, descending: view.sort === index ? !view.descending : index > 2 });
      showPods();
    };
    return html("th", { scope: "col", class: column.number && "number", title: column.help }, label);
  }));
  $(`#${id} .more`).onclick = () => {
    view[id] += 100;
    show();
  };
}
for (const button of $("#windows").children) {
  button.onclick = () => {
    for (const other of $("#windows").children) other.ariaPressed = other === button;
    view.window = Number(button.dataset.window);
    poll();
  };
}
for (const chart of document.querySelectorAll(".chart")) {
  chart.onpointermove = chart.onpointerleave = (event) => {
    const at = event.clientX - chart.getBoundingClientRect().left;
    view.hover = event.type === "pointermove" ? { [chart.parentNode.id]: at } : {};
    showCharts();
  };
}
$("#live").onclick = () => {
  view.paused = !view.paused;
  poll();
};
$("#login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", $("#token").value.trim());
  $("#token").value = "";
  poll();
};
$("#filter").oninput = showPods;
window.onresize = show;
document.onvisibilitychange = () => document.hidden || view.paused || poll();
poll();
