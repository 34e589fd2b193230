// The three charts over time, and the token account.
const ACCOUNT = [
  ["cached", "Cached", "warm", "Found on the chosen pod."],
  ["mispredicted", "Mispredicted", "bad", "Predicted, and not found."],
  ["passed_over", "Passed over", "amber", "Cached on a busier pod."],
  ["evicted", "Evicted", "violet", "Seen before, no longer cached."],
  ["block_tail", "Block tail", "blue", "Known, but less than a block."],
  ["never_seen", "Never seen", "slate", "New text. No cache could help."],
  ["not_scorable", "Not scorable", "grey", "Routed by load alone."],
];

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return power * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((factor) => factor * power >= value * 0.999);
}

// Each of `series` is { name, color, values }, with null where a step had no requests.
function drawChart(card, { series, format, top, bars }) {
  const { now, window: length, steps } = view.status;
  const box = $(".chart", card),
    width = Math.max(box.clientWidth, 120),
    height = box.clientHeight;
  const left = 46,
    floor = height - 18,
    pitch = (width - left) / steps.length;
  top ??= roundUp(Math.max(...series.flatMap((line) => line.values)) || 1);
  const x = (index) => left + (index + 0.5) * pitch,
    y = (value) => floor - ((floor - 6) * value) / top;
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
    points.forEach((point, n) =>
      n && point[0] - points[n - 1][0] < 4.5 * pitch ? runs.at(-1).push(point) : runs.push([point]),
    );
    for (const run of runs) {
      const [first, last] = [run[0], run.at(-1)];
      if (area)
        plot.append(svg("path", { class: "area", color, d: `M${first[0]},${floor}L${run.join("L")}V${floor}` }));
      plot.append(svg("path", { class: "stroke", color, d: `M${run.join("L")}` }));
      if (run.length === 1 || run === runs.at(-1))
        plot.append(svg("circle", { cx: last[0], cy: last[1], r: 3, color }));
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
  const column = (name) => steps.map((step) => step[name]),
    step = length / steps.length;
  const rates = (name) => column(name).map((value, n) => value / (n < steps.length - 1 ? step : Math.max(lastStep, 1)));
  const headline = (card, value, label, ...aside) =>
    $(".figure", card).replaceChildren(
      html("b", {}, value),
      html("span", {}, ...label),
      html("span", { class: "aside" }, ...aside),
    );
  const [hits, latency, traffic] = ["#hit-rate", "#latency", "#traffic"].map((id) => $(id));

  const accuracy = `${percent(Math.floor((1000 * totals.exact) / totals.checked) / 1000, 1)} predicted exactly`;
  const guessed = totals.checked < totals.answered;
  const label = !guessed ? "of tokens" : totals.checked ? "of tokens, partly predicted" : "of tokens, predicted";
  headline(hits, percent(totals.hit_rate, 1), [label], totals.checked ? accuracy : "");
  const basis = `The engines reported the hit in ${count(totals.checked)} of ${plural(totals.answered, "answer")}.`;
  $(".basis", hits).textContent = totals.answered ? basis : "";
  drawChart(hits, {
    series: [{ name: "hit rate", color: "warm", values: column("hit_rate"), area: true }],
    format: percent,
    top: 1,
  });

  headline(
    latency,
    seconds(totals.first_byte_p50),
    [key("blue"), "median"],
    key("slate"),
    `p95 ${seconds(totals.first_byte_p95)}`,
  );
  const quantiles = [
    { name: "p95", color: "slate", values: column("first_byte_p95") },
    { name: "median", color: "blue", values: column("first_byte_p50"), area: true },
  ];
  drawChart(latency, { series: quantiles, format: seconds });

  const rate = totals.requests / Math.max(1, Math.min(length - step + lastStep, uptime));
  const failures = span(totals.errors ? "bad" : "", `${count(totals.errors)} failed`, "Answered with 429 or 5xx");
  headline(traffic, short(rate), ["a second"], `${count(totals.requests)} in all, `, failures);
  const bars = [
    { name: "all", color: "slate", values: rates("requests") },
    { name: "failed", color: "bad", values: rates("errors") },
  ];
  drawChart(traffic, { series: bars, format: (value) => `${short(value)}/s`, bars: true });
}

function showAccount() {
  const { token_account: account, totals } = view.status,
    total = ACCOUNT.reduce((sum, [name]) => sum + account[name], 0);
  $("#account .title .dim").textContent = `${short(total)} tokens ${inWindow()}`;
  const parts = ACCOUNT.filter(([name]) => account[name]);
  $("#account .stack").replaceChildren(
    ...parts.map(([name, title, color]) =>
      html("div", { color, title, style: { flex: `${(100 * account[name]) / total} 0 0` } }),
    ),
  );
  $("#account dl").replaceChildren(
    ...ACCOUNT.map(([name, title, color, meaning]) => {
      const amount = html(
        "dd",
        {},
        html("b", {}, percent(total ? account[name] / total : null, 1)),
        short(account[name]),
      );
      const unchecked = name === "cached" ? totals.answered - totals.checked : 0;
      const text = unchecked ? `Only predicted for ${plural(unchecked, "answer")}.` : meaning;
      return html("div", {}, html("dt", {}, key(color), title), amount, html("dd", {}, text));
    }),
  );
}
