# A JSON patch that lets requests finish when a pod stops. vLLM before 0.18 refuses the flag.
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --shutdown-timeout=120
- op: add
  path: /spec/template/spec/terminationGracePeriodSeconds
  value: 150
