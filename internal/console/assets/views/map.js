// Three columns: devices that forward, the zones that they lead to, and the hosts in those zones.

import { h, svg } from "../dom.js";
import { card, empty, note } from "../parts.js";
import { link } from "../route.js";
import { count, few, number, some } from "../words.js";

const [width, height, pitch, top] = [220, 52, 66, 40];
const columns = [70, 440, 770];

const clip = (text, limit) => (text.length > limit ? `${text.slice(0, limit - 1)}…` : text);
const zonesOf = (d) => [...d.bindings.map((b) => b.zone), ...d.within];

// stack puts each node as near to the height that it wants as those before it allow.
function stack(nodes, x, wanted) {
  let free = top;
  for (const node of nodes.toSorted((a, b) => wanted(a) - wanted(b))) {
    Object.assign(node, { x, y: Math.max(Number.isFinite(wanted(node)) ? wanted(node) : 0, free) });
    free = node.y + pitch;
  }
}

function box(node, kind, href, title, about, whole) {
  return svg("a.node", { class: kind, href, "aria-label": whole },
    svg("title", whole), svg("rect", { x: node.x, y: node.y, width, height, rx: kind === "zone" ? height / 2 : 8 }),
    svg("text.title", { x: node.x + 20, y: node.y + 22 }, clip(title, 24)), svg("text.about", { x: node.x + 20, y: node.y + 39 }, clip(about, 30)));
}

function deviceBox(d) {
  const [first] = d.declared.names;
  const alone = d.declared.total === 1 && !first.includes("*");
  const about = [alone ? d.class : count(d.machines, d.class), d.troubled > 0 && (alone ? "in trouble" : `${number(d.troubled)} in trouble`)].filter(Boolean).join(" · ");
  const shared = d.declared.total === 1 ? first : [d.class, ...zonesOf(d).slice(0, 4).map((zone) => `zone=${zone}`)].join(" ");
  return box(d, d.troubled > 0 ? "device troubled" : "device", alone ? link("fleet", first) : link("fleet", "", { search: shared }),
    some(d.declared, 1), about, `${some(d.declared, 8)}: ${about}; ${few(zonesOf(d), undefined, 8) || "in no declared zone"}`);
}

function zoneBox(z) {
  const about = some(z.subnets, 1).replace(/ and (.*) more/, " +$1") || (z.default ? "every other address" : "by interface");
  const title = z.parent ? `${z.name}, in ${z.parent}` : z.name;
  return box(z, "zone", link("fleet", "", { search: `zone=${z.name}` }), title, about, `Zone ${title}: ${some(z.subnets, 8) || about}`);
}

function wire(left, right, kind) {
  const [x1, y1, x2, y2] = [left.x + width, left.y + height / 2, right.x, right.y + height / 2];
  const bend = x1 + (x2 - x1) * 0.35;
  return svg("path.wire", { class: kind, d: `M${x1} ${y1}C${bend} ${y1} ${bend} ${y2} ${x1 + (x2 - x1) * 0.7} ${y2}H${x2}` });
}

export function drawing(map) {
  if (map.zones.length === 0) return card("", empty("No zone matches", "Give parts of zones' names, with spaces between them."));
  const [gateways, hosts] = [map.devices.filter((d) => d.class !== "host"), map.devices.filter((d) => d.class === "host")];
  // The zones of one device stand together, which keeps wires from crossing.
  const gatewayOf = (z) => {
    const parent = map.zones.find((other) => other.name === z.parent);
    const at = gateways.findIndex((d) => zonesOf(d).includes(z.name));
    return at >= 0 ? at : parent ? gatewayOf(parent) : gateways.length;
  };
  const zones = new Map(map.zones.toSorted((a, b) => gatewayOf(a) - gatewayOf(b)).map((z, i) => [z.name, { ...z, x: columns[1], y: top + i * pitch }]));
  const middle = (d) => zonesOf(d).reduce((sum, name) => sum + zones.get(name).y, 0) / zonesOf(d).length || Infinity;
  stack(gateways, columns[0], middle);
  stack(hosts, columns[2], middle);

  const bottom = Math.max(...[...zones.values(), ...map.devices].map((node) => node.y)) + pitch;
  const linked = gateways.filter((d) => d.transit.length > 0);
  const ys = linked.map((d) => d.y + height / 2);
  const interfaces = (z) => [...new Set(gateways.flatMap((d) => d.bindings).filter((b) => b.zone === z.name).flatMap((b) => b.interfaces))];
  return [
    map.omitted_zones > 0 && note("busy", `${count(map.omitted_zones, "more zone")} did not fit. To see any of them, type their names above.`),
    card("",
      h("div.scroll", svg("svg.map", { viewBox: `0 0 1010 ${bottom}`, role: "group", "aria-label": "Zones and devices" },
        ["Firewalls and routers", "Zones", "Hosts"].map((title, i) => svg("text.column", { x: columns[i] + 20, y: 22 }, title)),
        linked.length > 0 && svg("path.wire.transit", { d: `M20 ${Math.min(...ys)}V${Math.max(...ys)}${ys.map((y) => `M20 ${y}H${columns[0]}`).join("")}` }),
        linked.map((d) => svg("text.port", { x: columns[0] - 5, y: d.y + height / 2 - 6 }, clip(d.transit.join(",").replace(/^\*$/, "others"), 6))),
        gateways.map((d) => d.bindings.map((b) => wire(d, zones.get(b.zone)))),
        hosts.map((d) => zonesOf(d).map((name) => wire(zones.get(name), d, "within"))),
        [...zones.values()].map((z) => [svg("text.port", { x: z.x - 8, y: z.y + height / 2 - 6 }, clip(interfaces(z).join(","), 10)), zoneBox(z)]),
        map.devices.map(deviceBox))),
      h("p.foot", "Solid lines are bindings, and dashed ones transit to the rest of the fleet. Devices that stand alike share a box.",
        map.omitted_devices > 0 && ` Not shown: ${count(map.omitted_devices, "device")}.`)),
  ];
}
