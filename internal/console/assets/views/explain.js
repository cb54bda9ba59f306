import { post } from "../api.js";
import { h } from "../dom.js";
import { badge, card, deviceLink, empty, facts, field, heading, problem, quiet, rest } from "../parts.js";
import { link, refresh } from "../route.js";
import { excerpt, filesOf, placeLink } from "../source.js";
import { capital, few, sentence, serviceOf } from "../words.js";

const maxDevices = 30;

export async function explain({ params, summary }) {
  const onsubmit = (event) => {
    event.preventDefault();
    location.hash = link("explain", "", Object.fromEntries([...new FormData(event.target)].map(([name, value]) => [name, value.trim()])));
    refresh();
  };
  const input = (title, name, placeholder, required) => field(title, { name, placeholder, required, value: params[name] ?? "" });
  return [
    heading("Explain", "What each device on a flow's way does with it now, with holds, blocks and live groups."),
    h("form.card.question", { onsubmit },
      input("From", "from", "10.1.0.5", true), input("To", "to", "10.4.0.10", true), input("Service", "service", "tcp/22, https, ping", true),
      input("Device", "device", "All on the way"), h("button.primary", { type: "submit" }, "Explain")),
    h("div.stack", { "aria-live": "polite" }, params.from && params.to && params.service ? await answers(params, summary.revision)
      : card("", empty("Ask about a flow", "Give two addresses and a service. With a device named, either end can be fw, the device itself."))),
  ];
}

async function answers({ from, to, service, device }, revision) {
  let trace;
  try {
    trace = await post("explain", { from, to, service, device });
  } catch (error) {
    if (error.status !== 404 && error.status !== 422) throw error;
    return problem({ message: error.message.replace(/^--(\w+):/, (_, name) => `${capital(name)}:`).replace("with --device", "under Device") });
  }
  if (trace.devices.length === 0) return card("", empty("No device is known to see this flow", "Name one above to ask it all the same."));
  const files = await filesOf(revision);
  const passes = trace.verdict === "accept";
  // Among thousands of answers, those that refuse are the ones to keep.
  const kept = new Set(trace.devices.toSorted((a, b) => (a.verdict === "accept") - (b.verdict === "accept")).slice(0, maxDevices));
  return [
    h("div.outcome", { class: passes ? "good" : "bad" }, h("strong", passes ? "Passes" : "Refused"), h("span", trace.summary)),
    h("ol.way", trace.devices.filter((e) => kept.has(e)).map((e) => h("li", { class: e.verdict === "accept" ? "good" : "bad" }, answer(e, files)))),
    rest(maxDevices, trace.devices.length, "device"),
  ];
}

function answer(e, files) {
  const end = (address, zones, port) => [h("span.mono", address), quiet(` in ${zones.join(" and ") || "no zone"}`, port && `, on ${port === "*" ? "any interface" : port}`)];
  return card([deviceLink(e.device), " ", badge(e.verdict), e.perhaps_on_the_way && quiet(" perhaps not on the way")],
    facts(
      ["Because", [e.reason, e.comment && h("p.comment", e.comment)]],
      ["Deciding line", e.file && [excerpt(files, e), placeLink(e)]],
      ["From", end(e.flow.source, e.source_zones, e.flow.in)],
      ["To", end(`${e.flow.dest} ${serviceOf(e.flow)}`, e.dest_zones, e.flow.out)],
      ["Translated", e.translations.map((t) => h("div", t.action, ", by ", placeLink(t)))],
      ["Limit", e.limit],
      ["Live groups", e.membership && few(e.membership)],
      ["Held for", e.held_for && h("a", { href: link("rollout") }, few(e.held_for))],
      ["Other firewall", e.found_firewall],
      ["But", e.caveat && sentence(e.caveat)]));
}
