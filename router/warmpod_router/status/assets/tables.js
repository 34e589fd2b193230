// The tables of pods and of recent decisions.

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

const stateOf = (pod) => (pod.healthy === false ? (pod.problem ? "down" : "starting") : (pod.state ?? "unknown"));
const pill = (state, text = state) => span(`pill ${STATES[state][0]}`, text, STATES[state][1]);
const fillOf = (pod) =>
  pod.cached_tokens != null && pod.cache_tokens ? Math.min(1, pod.cached_tokens / pod.cache_tokens) : null;

function modelsCell(pod) {
  if (pod.problem) return span("clip bad", pod.problem, pod.problem);
  const notes = [
    pod.adapters.length && `+ ${plural(pod.adapters.length, "adapter")}`,
    pod.healthy == null && "(events only)",
  ];
  const title = [...pod.models, ...pod.adapters].join("\n");
  return html(
    "span",
    { title },
    span("clip", pod.models[0] ?? NONE),
    span("dim", ` ${notes.filter(Boolean).join(" ")}`),
  );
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
  {
    name: "Cache in use",
    value: (pod) => pod.kv_usage,
    help: "Held by running requests",
    cell: (pod) => (pod.kv_usage == null ? span("dim", NONE) : meter(pod.kv_usage, "blue", [percent(pod.kv_usage)])),
  },
  { name: "Cache fill", value: fillOf, cell: fillCell, help: "Held by prefixes that can give a hit" },
  { name: "Requests", number: true, value: (pod) => pod.requests, help: "Since the router started" },
  {
    name: "Hit rate",
    number: true,
    value: (pod) => pod.hit_rate,
    cell: (pod) => percent(pod.hit_rate),
    help: "Since the router started",
  },
];

function hitCell(row) {
  if (!row.pod || !row.prompt_tokens) return span("dim", NONE);
  const share = Math.min(1, (row.cached_tokens ?? row.predicted_tokens) / row.prompt_tokens);
  return meter(share, "warm", [percent(share)]);
}

const DECISION_COLUMNS = [
  { name: "Ended", cell: (row) => span("dim", clock(row.ended_at)) },
  {
    name: "Request",
    cell: (row) =>
      span(
        "mono dim",
        row.request_id.length > 9 ? `\u2026${row.request_id.slice(-8)}` : row.request_id,
        row.request_id,
      ),
  },
  { name: "Model", cell: (row) => span("clip", row.model ?? NONE, row.model) },
  { name: "Pod", cell: (row) => (row.pod ? span("mono", target(row)) : span("dim", "none")) },
  { name: "Prompt", number: true, value: (row) => row.prompt_tokens || null, help: "Tokens" },
  {
    name: "Predicted",
    number: true,
    value: (row) => (row.pod ? row.predicted_tokens : null),
    help: "Cached tokens, as the router expected",
  },
  {
    name: "Reported",
    number: true,
    help: "Cached tokens, as the engine answered",
    cell: (row) =>
      span([null, row.predicted_tokens].includes(row.cached_tokens) ? "" : "warn", count(row.cached_tokens)),
  },
  { name: "Hit", cell: hitCell },
  { name: "First byte", number: true, cell: (row) => seconds(row.first_byte_seconds) },
  { name: "Total", number: true, cell: (row) => seconds(row.seconds) },
  {
    name: "Status",
    number: true,
    cell: (row) => span(row.status < 400 ? "dim" : row.status < 500 ? "warn" : "bad", String(row.status)),
  },
];

function showRows(id, columns, rows, emptyText) {
  const cell = (column, row) =>
    html("td", { class: column.number && "number" }, column.cell?.(row) ?? count(column.value(row)));
  const shown = rows.slice(0, view[id]).map((row) => html("tr", {}, ...columns.map((column) => cell(column, row))));
  if (!rows.length) shown.push(html("tr", {}, html("td", { class: "empty", colspan: columns.length }, emptyText)));
  $(`#${id} tbody`).replaceChildren(...shown);
  Object.assign($(`#${id} .more`), {
    hidden: rows.length <= view[id],
    textContent: `Show more (${count(rows.length - view[id])} left)`,
  });
}

const collate = new Intl.Collator("en", { numeric: true }).compare;

function showPods() {
  const { pods } = view.status,
    words = $("#filter").value.toLowerCase().split(/\s+/);
  const counts = Object.keys(STATES).map((state) => [state, pods.filter((pod) => stateOf(pod) === state).length]);
  $("#pod-counts").replaceChildren(
    ...counts
      .reverse()
      .filter(([, n]) => n)
      .map(([state, n]) => pill(state, `${count(n)} ${state}`)),
  );
  const text = (pod) => [target(pod), stateOf(pod), ...pod.models, ...pod.adapters].join(" ").toLowerCase();
  const { value } = POD_COLUMNS[view.sort],
    direction = view.descending ? -1 : 1;
  const compare = (a, b) => (typeof a === "string" ? collate(a, b) : (a ?? -1) - (b ?? -1));
  const rows = pods.filter((pod) => words.every((word) => text(pod).includes(word)));
  rows.sort((a, b) => direction * compare(value(a), value(b)) || collate(target(a), target(b)));
  [...$("#pods thead tr").children].forEach((header, index) => {
    header.ariaSort = index === view.sort ? (view.descending ? "descending" : "ascending") : null;
  });
  showRows(
    "pods",
    POD_COLUMNS,
    rows,
    pods.length ? "No pod matches the filter." : "No pods yet. Name some with --pod, --selector or --dns.",
  );
}
