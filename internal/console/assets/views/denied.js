import { action, block, unblock } from "../actions.js";
import { get } from "../api.js";
import { h } from "../dom.js";
import { badge, card, deviceLink, empty, explainLink, filter, heading, note, nothing, problem, quiet, rest, table, when } from "../parts.js";
import { refine, refresh } from "../route.js";
import { placeLink } from "../source.js";
import { clock, count, few, number, serviceOf } from "../words.js";

const [maxKept, maxShown] = [2000, 100];

const causes = {
  rule: "A rule", default: "No rule matches", "no-zone": "In no zone", limit: "Over a limit",
  hold: "Held by a rollout", block: "Blocked", cut: "Connection was cut", invalid: "Invalid packet",
};

// log has the newest packets of the device that is asked about, newest first.
let log = { packets: [] };
let paused = false;

async function catchUp(device) {
  const was = log.cursor && log.device === device ? log : { packets: [] };
  if (paused && was.cursor) return;
  let more = await get("log", { device, denied: true, cursor: was.cursor, limit: maxKept });
  // Whoever has fallen this far behind wants the newest, not the next.
  const overrun = was.cursor && more.packets.length === maxKept;
  if (overrun) more = await get("log", { device, denied: true, limit: maxKept });
  const fresh = more.packets.reverse();
  log = { device, cursor: more.cursor, packets: [...fresh, ...(overrun ? [] : was.packets)].slice(0, maxKept) };
}

const textOf = (p) => [p.device, p.source, p.dest, serviceOf(p), p.source_zones, p.dest_zones, p.verdict, p.comment].join(" ").toLowerCase();

// folded has one row for the packets that differ only in their time and source port.
const folded = (packets) => [...Map.groupBy(packets, (p) => `${textOf(p)} ${p.cause} ${p.rule}`)].map(([key, alike]) => ({ ...alike[0], key, times: alike.length }));

export async function denied(app) {
  const { params } = app;
  const [{ blocks }, unknown] = await Promise.all([get("blocks"), catchUp(params.device).catch((error) => {
    if (error.status !== 404 && error.status !== 422) throw error;
    return error;
  })]);
  const words = (params.search ?? "").toLowerCase().split(/\s+/);
  const found = folded(log.packets.filter((p) => (!params.cause || p.cause === params.cause) && words.every((word) => textOf(p).includes(word))));
  const lost = log.packets.reduce((sum, p) => sum + (p.lost ?? 0), 0);
  const toggle = () => {
    paused = !paused;
    refresh();
  };
  return [
    heading("Denied traffic", "A sample of what devices refuse, newest first, with repeats counted.",
      h("button", { type: "button", "aria-pressed": String(paused), onclick: toggle }, h("span.state", { class: paused ? "plain" : "good" }, paused ? "Paused" : "Live")),
      action(app, "Block an address…", () => block())),
    blocks.length > 0 && card(["Blocks ", h("span.count", number(blocks.length))], blockList(app, blocks.filter((b) => words.every((word) => b.address.includes(word))))),
    h("div.tools", filter("search", params, "Address, port, zone"), filter("device", params, "Device or template"),
      h("select", { "aria-label": "Cause", value: params.cause ?? "", onchange: ({ target }) => refine({ cause: target.value }) },
        h("option", { value: "" }, "Any cause"), Object.entries(causes).map(([value, title]) => h("option", { value }, title)))),
    unknown ? problem(unknown) : card("",
      found.length > 0 ? packets(app, found.slice(0, maxShown))
        : log.packets.length > 0 ? empty("Nothing matches", `None of the last ${count(log.packets.length, "packet")} does. Name a device to look further back.`)
        : empty("Nothing has been denied", "Packets show here as devices refuse them. The list starts afresh when the server does."),
      rest(maxShown, found.length, "flow")),
    lost > 0 && note("plain", `${count(lost, "more packet")} came too fast for the log.`),
  ];
}

function packets(app, list) {
  const end = (address, zones) => [h("span.mono", address), " ", quiet(zones?.[0])];
  return table([
    ["Last", (p) => h("time.quiet", { datetime: p.time, title: new Date(p.time).toLocaleString() }, clock(p.time))],
    ["Packets", (p) => number(p.times), "number titled"],
    ["Device", (p) => deviceLink(p.device)],
    ["Verdict", (p) => badge(p.would_drop ? "would drop" : p.verdict)],
    ["From", (p) => end(p.source, p.source_zones), "wide titled"],
    ["To", (p) => end(p.dest, p.dest_zones), "titled"],
    ["Service", (p) => h("span.mono", serviceOf(p))],
    ["Because", (p) => [p.origin && p.cause === "rule" ? placeLink(p.origin) : causes[p.cause] ?? p.cause, " ", p.comment && h("span.quiet.clipped", { title: p.comment }, p.comment)], "lead"],
    ["", (p) => h("span.row", h("a", { href: explainLink(p) }, "Explain"), p.cause !== "block" && action(app, "Block…", () => block(p.source))), "number"],
  ], list, (p) => p.key);
}

const blockList = (app, blocks) => (blocks.length === 0 ? h("p.foot", "None matches the search.") : [
  table([
    ["Address", (b) => h("span.mono", b.address), "lead"],
    ["Devices", (b) => [few(b.devices) || "all", b.waiting_for.length > 0 && quiet(`, not yet on ${few(b.waiting_for, undefined, 2)}`)], "titled"],
    ["Ends", (b) => (b.until ? when(b.until) : "when lifted"), "titled"],
    ["By", (b) => b.author, "titled"],
    ["Reason", (b) => b.message ?? nothing(), "lead"],
    ["", (b) => action(app, "Lift…", () => unblock(b)), "number"],
  ], blocks.slice(-5).reverse()),
  rest(5, blocks.length, "block"),
]);
