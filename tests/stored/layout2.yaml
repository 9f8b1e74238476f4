napc: 2
cpu:
  features:
    fine.state: {registers: [1, 2, 1], weight_gradient: {registers: [1, 1, 3, 3], deferred: false}}
  calls:
    - when: {gradient: false, batch: [1, 4]}
      plan: sweep
      band: 8
      operations:
        fine.state invariant part: {winograd: true, registers: [1, 1, 2]}
cuda:
  plan: tiled
  features:
    coarse.state: {backward: {registers: [2, 1, 1], staged: false}}
