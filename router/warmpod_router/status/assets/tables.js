// The tables of pods, refusals and recent decisions.

// Each state's colour, worst first, which is the order of the table. Any other state is one that is not exact.
const STATES = {
  down: "bad",
  ejected: "bad",
  failing: "bad",
  draining: "warn",
  idle: "dim",
  starting: "dim",
  recovering: "warn",
  partial: "warn",
  unknown: "dim",
  estimated: "dim",
  exact: "good",
};

function stateOf(pod) {
  if (pod.drain) return pod.drain;
  if (pod.healthy === false) return pod.problem ? "down" : "starting";
  return pod.ejected ? "ejected" : pod.failure ? "failing" : (pod.state ?? "unknown");
}

// What is wrong with a pod, and what to do about it. Empty for one that is exact and serves.
function noteOf(pod) {
  if (pod.drain) return pod.drain === "idle" ? "It is drained, and can be stopped." : "It finishes its requests, and gets no new ones.";
  if (pod.healthy === false) return pod.problem ? `It gets no requests: ${pod.problem}.` : "";
  if (pod.ejected || pod.failure)
    return `${pod.failure ?? ""} ${pod.ejected ? "It is ejected, and will be tried again. " : ""}Read its engine's log.`;
  return `${pod.cause} ${pod.remedy}`.trim();
}

const colorOf = (state) => STATES[state] ?? "warn";
const orderOf = (state) => Object.keys(STATES).indexOf(state in STATES ? state : "partial");
const pill = (state, text = state) => span(`pill ${colorOf(state)}`, text);
const fillOf = (pod) =>
  pod.cached_tokens != null && pod.cache_tokens ? Math.min(1, pod.cached_tokens / pod.cache_tokens) : null;

function modelsCell(pod) {
  const notes = [
    pod.adapters.length && `+ ${plural(pod.adapters.length, "adapter")}`,
    pod.role !== "both" && `(${pod.role})`,
    pod.healthy == null && "(events only)",
    pod.engine && `on ${pod.engine}`,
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
  { name: "State", value: (pod) => orderOf(stateOf(pod)), cell: (pod) => pill(stateOf(pod)) },
  { name: "Model", value: (pod) => `${pod.models[0] ?? ""} ${pod.role}`, cell: modelsCell },
  { name: "In flight", number: true, value: (pod) => pod.in_flight, help: "Requests from this router" },
  { name: "Waiting", number: true, value: (pod) => pod.waiting, help: "Requests in the engine's own queue" },
  {
    name: "Cache in use",
    value: (pod) => pod.kv_usage,
    help: "Held by running requests",
    cell: (pod) => (pod.kv_usage == null ? span("dim", NONE) : meter(pod.kv_usage, "blue", [percent(pod.kv_usage)])),
  },
  { name: "Cache fill", value: fillOf, cell: fillCell, help: "Held by prefixes that can give a hit" },
  { name: "Requests", number: true, value: (pod) => pod.requests, help: "In the chosen window" },
  {
    name: "Failed",
    number: true,
    value: (pod) => pod.failures,
    cell: (pod) => span(pod.failures ? "bad" : "", count(pod.failures)),
  },
  { name: "Retried", number: true, value: (pod) => pod.retries, help: "Sent on to another pod" },
  {
    name: "Hit rate",
    number: true,
    value: (pod) => pod.hit_rate,
    cell: (pod) => `${percent(pod.hit_rate)}${pod.unchecked ? " predicted" : ""}`,
    help: "In the chosen window",
  },
];

const REASONS = {
  body_too_large: "The body is over --max-body-bytes",
  buffers_full: "--max-buffered-bytes is reached",
  context_length_exceeded: "The prompt is over --max-prompt-tokens",
  displaced: "The router is full, and another tenant took its place",
  held_too_long: "It was held for --first-byte-timeout",
  invalid_api_key: "No API key, or a wrong one",
  model_not_found: "No pod lists this model",
  no_pod: "No healthy pod serves this model",
  out_of_descriptors: "The router is out of file descriptors",
  overloaded: "The pods are busy, and --max-held is reached",
  router_overloaded: "The router is short of CPU",
  tenant_max_in_flight: "A tenant is at its max-in-flight",
  tenant_tokens_per_minute: "A tenant is at its tokens-per-minute",
  too_many_requests: "--max-in-flight is reached",
};
const reasonOf = (code) => REASONS[code] ?? code?.replaceAll("_", " ") ?? "The request is not valid";

const REFUSAL_COLUMNS = [
  { name: "Requests", number: true, value: (row) => row.requests },
  { name: "Status", number: true, cell: (row) => String(row.status) },
  { name: "Reason", cell: (row) => reasonOf(row.code) },
  { name: "Model asked for", cell: (row) => span("clip", row.model ?? NONE, row.model) },
];

function hitCell(row) {
  if (!row.pod || !row.prompt_tokens) return span("dim", NONE);
  const share = Math.min(1, (row.cached_tokens ?? row.predicted_tokens) / row.prompt_tokens);
  return meter(share, "warm", [percent(share)]);
}

const DECISION_COLUMNS = [
  { name: "Ended", cell: (row) => span("dim", clock(row.ended_at)) },
  { name: "Request", cell: requestLink, help: "Click one to see where its time went" },
  { name: "Model", cell: (row) => span("clip", row.model ?? NONE, row.model) },
  { name: "Pod", cell: (row) => (row.pod ? span("mono", [row.prefill_pod, target(row)].filter(Boolean).join(" \u2192 ")) : span("dim", row.status === 499 ? "none" : reasonOf(row.error))) },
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

// `note` gives a row a second line of text.
function showRows(id, columns, rows, emptyText, note = () => "") {
  const cell = (column, row) =>
    html(
      "td",
      { class: column.number && "number", "data-label": column.name },
      column.cell?.(row) ?? count(column.value(row)),
    );
  const shown = rows.slice(0, view[id]).flatMap((row) => {
    const line = html("tr", {}, ...columns.map((column) => cell(column, row)));
    return note(row) ? [line, html("tr", { class: "note" }, html("td", { colspan: columns.length }, note(row)))] : line;
  });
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
  const states = [...grouped(pods, stateOf)].sort(([a], [b]) => orderOf(b) - orderOf(a));
  $("#pod-counts").replaceChildren(...states.map(([state, all]) => pill(state, `${count(all.length)} ${state}`)));
  const text = (pod) => [target(pod), stateOf(pod), pod.engine, ...pod.models, ...pod.adapters].join(" ").toLowerCase();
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
    noteOf,
  );
}
