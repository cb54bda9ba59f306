import { action, skip } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { badge, card, empty, facts, filter, heading, note, nothing, quiet, state, table, when } from "../parts.js";
import { link, linkWith } from "../route.js";
import { capital, count, few, number, sentence } from "../words.js";

const pageSize = 50;
const standings = { trouble: "In trouble", changing: "Changing", unenrolled: "Not enrolled", healthy: "Healthy" };

const contact = (d) => (d.online ? "connected" : d.last_seen ? when(d.last_seen) : d.phase === "unenrolled" ? quiet("never seen") : h("span.quiet", { title: "Not since the server started" }, "unknown"));

export async function fleet(app) {
  if (app.name) return device(app);
  const { search, standing } = app.params;
  const wanted = Math.max(parseInt(app.params.page) || 1, 1);
  const { counts, matching, offset, devices } = await get("fleet", { search, standing, offset: (wanted - 1) * pageSize, limit: pageSize });
  const total = Object.values(counts).reduce((sum, n) => sum + n, 0);
  const [page, pages] = [Math.floor(offset / pageSize) + 1, Math.ceil(matching / pageSize)];
  const turn = (title, to) => h("a.button", { href: to >= 1 && to <= pages && linkWith({ page: to }) }, title);
  const tile = (title, key, n) => h("a.tile", { class: n > 0 && key, href: linkWith({ standing: key, page: "" }), "aria-current": (standing ?? "") === key && "true" },
    h("span", title), h("strong", number(n)));
  return [
    heading("Fleet", "Every device, those in trouble first.", filter("search", app.params, "Search names, addresses, labels, states", { page: "" })),
    h("nav.tiles", { "aria-label": "Standings" }, tile(search ? "Matching" : "All devices", "", total), Object.entries(standings).map(([key, title]) => tile(title, key, counts[key] ?? 0))),
    counts.unenrolled === total && !search && note("busy", "No machine has joined yet. Make a token with ", h("code", `sluice enroll ${devices[0]?.name ?? "DEVICE"}`), ", and give it to ", h("code", "sluice agent --join"), " there."),
    card("", devices.length > 0 ? list(devices) : search ? empty("No device matches", "Try part of a name, an address, label=value, or a word such as offline.")
      : standing ? empty("None just now", `No device is ${standings[standing].toLowerCase()}.`)
      : empty("No devices yet", "Name one in the policy, or let a machine of a template join.", "sluice enroll DEVICE"),
    pages > 1 && h("div.foot.pager", h("span", `${number(offset + 1)}–${number(offset + devices.length)} of ${number(matching)}`), turn("Previous", page - 1), turn("Next", page + 1))),
  ];
}

const list = (devices) => table([
  ["Device", (d) => [h("a.name", { href: link("fleet", d.name) }, d.name), " ", quiet(d.class)], "half"],
  ["State", (d) => h("span.row", state(d.phase), d.troubles.map(badge)), "half"],
  ["Generation", (d) => (d.program ? d.generation : nothing()), "number titled"],
  ["Mode", (d) => d.mode ?? nothing()],
  ["Last contact", contact],
  ["Drift", (d) => (d.drift ? count(d.drift.repairs, "repair") : nothing()), "optional"],
  ["Degraded", (d) => few(d.degraded_modules) || nothing(), "optional"],
  ["Addresses", (d) => (d.addresses.length ? h("span.mono", few(d.addresses, undefined, 1)) : nothing()), "optional"],
], devices, (d) => d.name);

async function device(app) {
  const [d] = (await get("fleet", { name: app.name })).devices;
  const back = h("a.back", { href: link("fleet") }, "← Fleet");
  if (!d) return [back, card("", empty(`There is no device ${app.name}`, "It may have retired, or left the policy."))];
  const modules = d.mode ? (await get(`devices/${encodeURIComponent(d.name)}/modules`)).modules : [];
  return [
    back,
    heading(d.name, [capital(d.class ?? "device"), d.template && ` of the template ${d.template}`],
      d.mode && h("a.button", { href: link("policy", "", { device: d.name }) }, "What it permits"),
      h("a.button", { href: link("denied", "", { device: d.name }) }, "What it denies"),
      d.awaited && action(app, "Skip…", () => skip(d.name))),
    d.phase === "unenrolled" && note("busy", "It has not joined, so it enforces nothing. Start with ", h("code", `sluice enroll ${d.name}`), "."),
    d.phase === "unmanaged" && note("warn", "It has left the policy, and keeps its last rules. Put it back, or use ", h("code", `sluice devices retire ${d.name}`), "."),
    d.error && note("bad", "It is not taking its program: ", d.error),
    d.paused && note("bad", "It is paused and filters nothing", d.pause?.until && [", and resumes ", when(d.pause.until)], ". To end that, run ", h("code", "sluice resume"), " on it."),
    d.troubles.includes("offline") && note("bad", "Its agent is not connected. It keeps enforcing the rules that it last confirmed."),
    d.skipped && note("warn", "It is skipped until it next connects, so the guarantee is waived for flows that cross it."),
    d.warning && note("warn", sentence(d.warning)),
    d.found_firewalls.flatMap((f) => f.problems ?? []).map((text) => note("warn", sentence(text))),
    card("State", facts(
      ["Phase", h("span.row", state(d.phase), d.troubles.map(badge))],
      ["Runs", d.program && `revision ${d.revision}, generation ${d.generation}`],
      ["Program", d.program && h("span.mono", d.program)],
      ["Holds flows for", d.held_for.length > 0 && h("a", { href: link("rollout") }, few(d.held_for, d.held_for.length + (d.held_for_more ?? 0)))],
      ["Mode", d.mode],
      ["Last contact", contact(d)],
      ["Addresses", d.addresses.length > 0 && h("span.mono", few(d.addresses, undefined, 32))],
      ["Labels", d.labels && Object.keys(d.labels).length > 0 && h("span.row", Object.entries(d.labels).map(([key, value]) => h("a.badge.plain", { href: link("fleet", "", { search: `${key}=${value}` }) }, `${key}=${value}`)))],
      ["Drift", d.drift?.repairs ? [`${count(d.drift.repairs, "repair")}, the last `, when(d.drift.last), `: ${d.drift.what}`] : "none"],
      ["Other firewalls", d.found_firewalls.map((f) => `${f.name}, with ${count(f.openings, "opening")} of Sluice's`).join("; ")])),
    modules.map((m) => card([`Module ${m.name} `, badge(m.state)],
      m.unusable.map((u) => note("warn", sentence(u.problem), " To remove the setting: ", h("code", u.mend))),
      table([
        ["Declared", (p) => h("span.mono", p.declared), "titled"],
        ["Published", (p) => (p.publish ? h("span.mono", p.publish) : quiet("withheld")), "titled"],
        ["Open to", (p) => few(p.sources) || quiet("nobody"), "titled"],
      ], m.ports))),
  ];
}
