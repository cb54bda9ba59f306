// Numbers, times and lists in words.

export const number = (n) => n.toLocaleString("en");
export const count = (n, one, many = `${one}s`) => `${number(n)} ${n === 1 ? one : many}`;
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1) + (/[.?]$/.test(text) ? "" : ".");
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function span(milliseconds) {
  const seconds = Math.max(Math.round(milliseconds / 1000), 0);
  if (seconds < 60) return `${seconds} s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)} min`;
  return seconds < 2 * 86400 ? `${Math.floor(seconds / 3600)} h` : `${Math.floor(seconds / 86400)} days`;
}

export const since = (time) => span(Date.now() - new Date(time));
export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");

export function few(names, total = names.length, limit = 4) {
  const shown = names.slice(0, limit);
  return shown.join(", ") + (total > shown.length ? ` and ${number(total - shown.length)} more` : "");
}

export const some = ({ names, total }, limit) => few(names, total, limit);

export function endpoint(address, port) {
  if (!port) return address;
  return address.includes(":") ? `[${address}]:${port}` : `${address}:${port}`;
}

// serviceOf writes a packet's protocol and port as explain takes them.
export function serviceOf({ protocol, dest_port: port }) {
  return port || String(protocol).startsWith("icmp") ? `${protocol}/${port ?? 0}` : String(protocol);
}
