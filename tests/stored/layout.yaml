napc: 1
cpu: {plan: columns, layers: {fine: {registers: [1, 2, 1]}}}
cuda: {plan: tiled, threads: 64}
