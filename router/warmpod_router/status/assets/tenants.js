// Who uses the fleet: a row for each tenant and model, the busiest first.

const NOTHING_USED = { requests: 0, refused: 0, prompt_tokens: 0, cached_tokens: 0, output_tokens: 0 };
const meanOf = (sum, number) => (number ? sum / number : null);
const workOf = (row) => row.prompt_tokens - row.cached_tokens + row.output_tokens;

const TENANT_COLUMNS = [
  { name: "Tenant", cell: (row) => span("clip", row.tenant, row.tenant) },
  { name: "Model", cell: (row) => span("clip", row.model ?? NONE, row.model) },
  { name: "In flight", number: true, value: (row) => row.in_flight, help: "All of the tenant's, held ones too" },
  { name: "Requests", number: true, value: (row) => row.requests },
  { name: "Refused", number: true, cell: (row) => span(row.refused ? "warn" : "", count(row.refused)) },
  { name: "Prompt tokens", number: true, cell: (row) => short(row.prompt_tokens) },
  { name: "Cached", number: true, cell: (row) => percent(meanOf(row.cached_tokens, row.prompt_tokens)) },
  { name: "Output tokens", number: true, cell: (row) => short(row.output_tokens) + (row.estimates ? " estimated" : "") },
  { name: "Mean held", number: true, cell: (row) => seconds(meanOf(row.held_seconds, row.requests)) },
  { name: "Mean first token", number: true, cell: (row) => seconds(meanOf(row.first_token_seconds, row.streams)) },
];

function showTenants() {
  const { tenants } = view.status,
    inFlight = new Map(Object.entries(view.status.in_flight_by_tenant)),
    listed = new Set(tenants.map((row) => row.tenant));
  const unfinished = [...inFlight.keys()].filter((tenant) => !listed.has(tenant)).map((tenant) => ({ tenant }));
  const rows = [...tenants, ...unfinished].map(({ tenant, model, used = NOTHING_USED }) => ({
    tenant,
    model,
    in_flight: inFlight.get(tenant) ?? 0,
    ...used,
  }));
  rows.sort((a, b) => b.in_flight - a.in_flight || workOf(b) - workOf(a));
  $("#tenants").hidden = !rows.length;
  $("#tenants .title .dim").textContent = inWindow();
  showRows("tenants", TENANT_COLUMNS, rows, "");
}
