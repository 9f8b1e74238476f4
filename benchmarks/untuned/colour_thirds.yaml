# A colour image of odd size, under layers a third as wide.
napc: 1
size: {height: 47, width: 61}
steps: 6
border: reflect
layers:
  - name: fine
    features:
      - {name: image, input: true, count: 3}
      - name: state
        count: 5
        transfer: tanh
        bias: learn
        projections:
          input: {from: image, window: 3}
          lateral: {from: state, window: 3}
          backward: {from: above.state}
  - name: coarse
    scale: 3
    features:
      - name: state
        count: 11
        transfer: relu
        bias: learn
        projections:
          forward: {from: below.state, window: 5}
          lateral: {from: state, window: 3}
outputs:
  colour: fine.state[0:3]
