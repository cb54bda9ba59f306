// Numbers, times and lists in words.

export const number = (n) => n.toLocaleString("en");
export const count = (n, one, many = `${one}s`) => `${number(n)} ${n === 1 ? one : many}`;
// capital leaves a text alone that starts with a file's name or an address.
export const capital = (text) => text.replace(/^[a-z](?=[a-z]*( |$))/, (letter) => letter.toUpperCase());
export const sentence = (text) => capital(text) + (/[.?]$/.test(text) ? "" : ".");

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

// serviceOf writes a packet's protocol and port as explain takes them.
export function serviceOf({ protocol, dest_port: port }) {
  return port || String(protocol).startsWith("icmp") ? `${protocol}/${port ?? 0}` : String(protocol);
}
