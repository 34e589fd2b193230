// The dialog that explains one past request.

const STAGES = {
  reading: "Reading the body",
  waiting_for_cpu: "Waiting for the router's CPU",
  tokenizing: "Tokenizing and scoring",
  held: "Held in the router",
  failed_legs: "Legs that failed",
  prefill: "The pod's queue and prefill",
  transfer: "Fetching the KV cache",
  decoding: "Decoding",
  on_pod: "On the pod",
};
const HOLD_CAUSES = {
  turn: "behind other held requests",
  prefill: "for the pod's earlier prefills",
  room: "for room on the pod",
};

function plainTable(names, rows) {
  const line = (tag, cells) =>
    html("tr", {}, ...cells.map((cell, at) => html(tag, { class: at ? "number" : null, "data-label": names[at] }, cell)));
  const body = html("tbody", {}, ...rows.map((row) => line("td", row)));
  return html("div", { class: "scroll" }, html("table", {}, html("thead", {}, line("th", names)), body));
}

function legNodes(leg, number) {
  const split = leg.divergence,
    terms = Object.keys(leg.candidates[0].terms).filter((term) => leg.candidates.some((each) => each.terms[term]));
  const sentences = [
    leg.prefill && `Prefilled on ${target(leg.prefill)}, in ${seconds(leg.prefill.seconds)}.`,
    leg.failure,
    ...Object.entries(leg.held_for).map(([cause, time]) => `Held ${seconds(time)} ${HOLD_CAUSES[cause]}.`),
    `Cached tokens: ${count(leg.predicted_tokens)} predicted, ${count(leg.cached_tokens)} reported.`,
    split && !split.token && "No pod held the prompt's first block.",
    split?.token && `The longest cached prefix, on ${target(split)}, ended at token ${count(split.token)}.`,
  ];
  const rows = leg.candidates.map((each) => [
    span("mono", target(each)),
    ...[each.cached_tokens, each.in_flight, ...terms.map((term) => each.terms[term]), each.cost].map((n) => count(n)),
  ]);
  return [
    html("h2", {}, `Leg ${number + 1}: ${target(leg)}, ${seconds(leg.seconds)}`),
    html("p", {}, sentences.filter(Boolean).join(" ")),
    plainTable(["Candidate", "Cached", "In flight", ...terms.map((term) => term.replaceAll("_", " ")), "Cost"], rows),
  ];
}

function reportNodes(report) {
  const facts = [
    `${report.route} ended with ${report.status} after ${seconds(report.seconds)}`,
    report.error && reasonOf(report.error),
    report.tenant && `tenant ${report.tenant}`,
    report.alias ? `${report.alias} as ${report.model}` : report.model,
    report.pod && `${count(report.prompt_tokens)} prompt and ${count(report.output_tokens)} output tokens`,
  ];
  const stages = Object.entries(report.time).filter(([, time]) => time > 0);
  const bar = (time) => meter(time / report.seconds, "blue", [seconds(time)]);
  return [
    html("p", {}, facts.filter(Boolean).join(" \u00b7 ")),
    plainTable(["Stage", "Time"], stages.map(([stage, time]) => [STAGES[stage], bar(time)])),
    ...report.legs.flatMap(legNodes),
  ];
}

async function showRequest(id) {
  let nodes;
  try {
    const answer = await ask(`v1/requests/${encodeURIComponent(id)}`),
      body = await answer.json();
    nodes = answer.ok ? reportNodes(body) : [html("p", {}, body.error.message)];
  } catch {
    nodes = [html("p", {}, "The router does not answer.")];
  }
  $("#request .mono").textContent = id;
  $("#request .report").replaceChildren(...nodes);
  $("#request").showModal();
}

function requestLink(row) {
  const id = row.request_id,
    button = html("button", { class: "link mono", title: id }, id.length > 9 ? `\u2026${id.slice(-8)}` : id);
  button.onclick = () => showRequest(id);
  return button;
}
