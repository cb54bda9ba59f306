package live

// Devices is the type of a group whose members are the addresses of the fleet's own machines. It has
// no source to ask: its Spec's members are devices' names and "label=value", and the server knows the rest.
const Devices Type = "devices"
