# The feed-forward counterpart of super_resolution (Behnke 2003, section 9.2.3): 3x3 windows, and no loops.
napc: 1
size: {height: 64, width: 64}
steps: 1
order: [middle, fine]

layers:
  - name: fine
    features:
      - name: sharp
        transfer: sigmoid
        bias: learn
        projections:
          backward: {from: above.hidden, window: 3, bias: learn}
  - name: middle
    features:
      - name: hidden
        count: 4
        transfer: sigmoid
        bias: learn
        projections:
          backward: {from: above.image, window: 3, bias: learn}
  - name: coarse
    features:
      - {name: image, input: true}

outputs:
  sharp: fine.sharp

train: {rate: 0.03}
