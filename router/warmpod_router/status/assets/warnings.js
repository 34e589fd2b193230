// What needs attention. It stands above all else, so that a phone shows it first.

function showWarnings() {
  const { models_without_pods: models, pods, refusals } = view.status;
  const warnings = models.map((model) => ["bad", `No pod serves ${model}.`, "Its requests get 503."]);
  for (const [source, problem] of Object.entries(view.status.reload_problems))
    warnings.push(["bad", `${source} cannot be reloaded.`, `${problem}. Its last good content stays in use.`]);
  if (view.status.needs_restart.length)
    warnings.push(["warn", "A restart is needed.", `It will apply the change to ${view.status.needs_restart.join(", ")}.`]);
  const troubled = [...grouped(pods.filter(noteOf), stateOf)].sort(([a], [b]) => orderOf(a) - orderOf(b));
  for (const [state, [first, ...others]] of troubled) {
    const who = others.length ? `${target(first)} and ${count(others.length)} more are` : `${target(first)} is`;
    warnings.push([colorOf(state), `${who} ${state}.`, noteOf(first)]);
  }
  if (refusals.length) {
    const total = refusals.reduce((sum, row) => sum + row.requests, 0);
    const headline = `The router refused ${plural(total, "request")} ${inWindow()}.`;
    warnings.push(["warn", headline, `Most often: ${reasonOf(refusals[0].code)}.`]);
  }
  $("#warnings").hidden = !warnings.length;
  $("#warnings").replaceChildren(
    ...warnings.map(([kind, headline, text]) => html("li", {}, html("b", { class: kind }, headline), ` ${text}`)),
  );
}
