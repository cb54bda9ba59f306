# A small office, with IPv4 and IPv6.
#
#   internet --wan0 [gateway] trunk0--uplink0 [rack] srv0-- servers (wiki among them)
#                 lan0   wifi0                       lab0-- lab
#                desks   visitors
zones:
  internet: {default: true}
  desks: {subnets: [10.10.0.0/23, "2001:db8:10::/64"]}
  printers: {subnets: 10.10.1.240/28, parent: desks}
  visitors: {subnets: [10.20.0.0/24, "2001:db8:20::/64"]}
  servers: {subnets: [10.30.0.0/24, "2001:db8:30::/64"]}
  lab: {subnets: 10.40.0.0/24}

groups:
  operators: {type: static, members: [10.10.0.8/29, "2001:db8:10::8/125"]}
  resolvers: {type: static, members: [10.30.0.53, "2001:db8:30::53"]}
  updates: {type: dns, members: [packages.example.org, security.example.org]}

services:
  web: [http, https, http3]
  printing: [tcp/631, tcp/9100]

management: {source: "desks:+operators", service: ssh}

fabrics:
  office: {enforce_on_routers: true}

modules:
  wiki:
    containers:
      app: {publish: ["443:8443", "2222:22"]}
    listens:
      - {port: 443, source: desks}
      - {port: 2222, source: "desks:+operators", why: pages are pushed with git}

devices:
  gateway:
    class: firewall
    forwarding: true
    bindings: {internet: wan0, desks: lan0, visitors: wifi0}
    transit: trunk0
    interfaces:
      wan0: {allow: dhcp-client, mss: pmtu}
      lan0: {allow: dhcp-server}
      wifi0: {allow: dhcp-server}
  rack:
    class: router
    fabric: office
    forwarding: true
    bindings: {servers: srv0, lab: lab0}
  wiki:
    class: host
    addresses: [10.30.0.10, "2001:db8:30::10"]
    labels: {role: web}
    modules: wiki

rules:
  - {action: reject, source: printers, dest: internet, comment: printers stay indoors}
  - {action: accept, source: [desks, visitors, servers, lab], dest: "servers:+resolvers", service: dns}
  - {action: accept, source: "servers:+resolvers", dest: internet, service: dns}
  - {action: accept, source: "desks:+operators", dest: [servers, lab], service: ssh}
  - {action: accept, source: desks, not_source: printers, dest: servers, service: web}
  - {action: accept, source: servers, dest: printers, service: printing}
  - {action: accept, source: servers, dest: "internet:+updates", service: web}
  - {action: accept, source: visitors, dest: internet, service: web}
  - {action: accept, source: all, dest: fw, service: ping, limit: {rate: 5/sec, per: source}}

policies:
  - {source: desks, dest: internet, action: accept}
  - {source: fw, dest: all, action: accept, devices: [gateway, rack]}
  - {source: internet, dest: all, action: drop}
  - {source: all, dest: all, action: reject, log: true}

nat:
  - {type: masquerade, source: [desks, visitors, servers], egress: internet}
  - {type: forward, source: internet, service: https, to: 10.30.0.10, comment: the wiki}

tests:
  - {source: "desks:+operators", dest: servers, service: ssh, expect: allow}
  - {source: servers, dest: "internet:+updates", service: https, expect: allow}
  - {source: visitors, dest: [desks, lab], expect: deny}
  - {source: internet, dest: [fw, servers], service: ssh, expect: deny}
  - {source: lab, dest: internet, expect: deny}
