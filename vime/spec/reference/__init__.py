"""Documents the spec: the reference pages, the JSON Schema and the starter specs."""
