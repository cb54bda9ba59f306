zones:
  net: {default: true}
  staff: {subnets: [10.1.0.0/24, 10.1.1.0/24]}
  guest: {subnets: [10.2.0.0/24]}
  srv: {subnets: [10.4.0.0/23]}

groups:
  cdn: {type: asn, members: [AS64500]}

management: {source: staff, service: ssh}

devices:
  edge:
    class: firewall
    bindings: {net: eth0, staff: eth1, guest: eth1}
    transit: eth2
  core:
    class: firewall
    bindings: {srv: [eth1, eth3]}
    transit: eth0

rules:
  - {action: accept, source: [staff, guest], dest: srv, service: http}
  - {action: accept, source: staff, dest: srv, service: ssh}
  - {action: accept, source: guest, dest: srv, service: tcp/8080}
  # Nobody reaches the database: edge stops staff, and core stops guests.
  - {action: accept, source: guest, dest: srv, service: postgres, devices: edge}
  - {action: accept, source: staff, dest: srv, service: postgres, devices: core}
  - {action: accept, source: guest, dest: "net:+cdn", service: https}

policies:
  - {source: all, dest: all, action: reject}

nat:
  - {type: masquerade, source: [staff, guest], egress: net}

tests:
  - {source: [staff, guest], dest: srv, service: postgres, expect: deny}
