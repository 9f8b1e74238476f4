# The fully connected classifier that the pyramid is compared with (Behnke 2003, section 7.4.2).
napc: 1
size: {height: 1, width: 1}
steps: 1
constants: {hidden: 32}

layers:
  - name: flat
    scale: global
    features:
      - {name: image, input: true, count: 32 * 16}
      - {name: units, count: hidden, transfer: sigmoid, bias: learn, projections: {all: {from: image}}}
      - {name: digits, count: 20, transfer: sigmoid, bias: {learn: -2}, projections: {all: {from: units}}}

outputs:
  digits: flat.digits
