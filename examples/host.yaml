# One server that answers SSH and HTTPS. It needs no interface names and no addresses.
zones:
  net: {default: true}

# The way in that no rule can close. Narrow it to your own addresses, like "net:192.0.2.0/24".
management: {source: net, service: ssh}

devices:
  web1:
    class: host
    interfaces:
      "*": {allow: dhcp-client}

rules:
  - {action: accept, source: net, dest: fw, service: [https, ping]}

policies:
  - {source: fw, dest: net, action: accept}

tests:
  - {source: net, dest: fw, service: [ssh, https], expect: allow}
  - {source: net, dest: fw, service: [postgres, redis], expect: deny}
