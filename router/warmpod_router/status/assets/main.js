// Polls the router, asks for its token, and wires up the controls.
const POLL_MS = 2000;

function show() {
  if (!view.status) return;
  const { policy, uptime, version, refusals, decisions } = view.status;
  $("#about").textContent = `${policy} policy \u00b7 up ${duration(uptime)} \u00b7 v${version}`;
  showWarnings();
  showCharts();
  showAccount();
  showTenants();
  showPods();
  $("#refusals").hidden = !refusals.length;
  $("#refusals .title .dim").textContent = inWindow();
  showRows("refusals", REFUSAL_COLUMNS, refusals, "");
  showRows("decisions", DECISION_COLUMNS, decisions, "No requests yet.");
  $("#slowest").hidden = !view.status.slowest.length;
  $("#slowest .title .dim").textContent = `to the first byte, ${inWindow()}`;
  showRows("slowest", DECISION_COLUMNS, view.status.slowest, "");
}

// A refresh would replace the selected text, so the figures stand still until the selection is gone.
const isSelecting = () => getSelection().toString() !== "" && getSelection().containsNode($("main"), true);

function showLink(problem, offline = false) {
  Object.assign($("#notice"), { hidden: !problem, textContent: problem ?? "" });
  $("main").classList.toggle("stale", offline);
  const paused = view.paused || isSelecting();
  const [textContent, className] = paused ? ["Paused", "dim"] : offline ? ["Offline", "bad"] : ["Live", "good"];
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

function ask(path) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token.slice(0, 4096).replace(/[^ -~]/g, "?")}` } : {};
  // A path alone would fail on a page that was opened with a user name in its URL.
  return fetch(new URL(path, location.origin + location.pathname), { headers, signal: AbortSignal.timeout(10000) });
}

let timer, latest;
async function poll(byTimer) {
  clearTimeout(timer);
  const mine = (latest = Symbol()),
    token = sessionStorage.getItem("token");
  let status, failure;
  try {
    const answer = await ask(`v1/status?window=${view.window}`);
    if (answer.ok) status = await answer.json();
    else failure = answer.status;
  } catch {
    failure = "nothing";
  }
  if (mine !== latest) return;
  // A proxy in front of the router may have its own way to refuse a token.
  if (failure === 401 || (token && [400, 403, 431].includes(failure))) return askForToken(true);
  if (!view.paused && !document.hidden) timer = setTimeout(poll, POLL_MS, true);
  if (failure) {
    const age = view.status ? ` These figures are from ${clock(view.status.now)}.` : "";
    return showLink(`The router answers ${failure}.${age}`, true);
  }
  if (byTimer && isSelecting()) return showLink(null);
  view.status = status;
  askForToken(false);
  showLink(status.indexer_problem && `Requests are routed without the index: ${status.indexer_problem}`);
  show();
}

for (const [id, columns] of [
  ["pods", POD_COLUMNS],
  ["tenants", TENANT_COLUMNS],
  ["refusals", REFUSAL_COLUMNS],
  ["decisions", DECISION_COLUMNS],
  ["slowest", DECISION_COLUMNS],
]) {
  $(`#${id} thead tr`).append(
    ...columns.map((column, index) => {
      const label = id === "pods" ? html("button", {}, column.name) : span("", column.name);
      if (id === "pods")
        label.onclick = () => {
          Object.assign(view, { sort: index, descending: view.sort === index ? !view.descending : index > 2 });
          showPods();
        };
      return html("th", { scope: "col", class: column.number && "number", title: column.help }, label);
    }),
  );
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
    if (!isSelecting()) showCharts();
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
$("#request .title button").onclick = () => $("#request").close();
$("#filter").oninput = showPods;
window.onresize = show;
document.onvisibilitychange = () => document.hidden || view.paused || poll();
poll();
