# Reads the two digits beside the point of a postage meter value (Behnke 2003, section 7.4.1).
# Feed-forward, with specific excitation and unspecific inhibition as in section 5.2.1.
napc: 1
name: meter_value
size: {height: 16, width: 32}
steps: 1

layers:
  - name: pixels
    features:
      - {name: image, input: true} # ink 1, paper 0
      - name: sum
        projections:
          smooth: {from: image, weights: 0.5 * binomial(3)}

  # Each inhibitory gain starts where it cancels half the mean of the random excitation.
  - name: edges
    features:
      - &inhibitory
        name: inhibitory
        projections:
          shrink: {from: below.sum, weights: mean}
      - name: excitatory
        count: 4
        transfer: &rectifier p_sigmoid(x, beta=2)
        projections:
          specific: {from: below.image, window: 4, sign: positive, gain: {learn: 2}}
          unspecific: {from: inhibitory, weights: -1, gain: {learn: 2}}
      - name: sum
        projections:
          smooth: {from: excitatory, weights: 0.33 * binomial(3)}

  - name: strokes
    features:
      - *inhibitory
      - name: excitatory
        count: 16
        transfer: *rectifier
        projections:
          specific: {from: below.excitatory, window: 4, sign: positive, gain: {learn: 2}}
          unspecific: {from: inhibitory, weights: -1, gain: {learn: 0.75}}
      - name: sum
        projections:
          smooth: {from: excitatory, weights: 0.22 * binomial(3)}

  - name: parts
    features:
      - *inhibitory
      - name: excitatory
        count: 32
        transfer: *rectifier
        projections:
          specific: {from: below.excitatory, window: 4, sign: positive, gain: {learn: 2}}
          unspecific: {from: inhibitory, weights: -1, gain: {learn: 0.28}}
      - name: sum # only the Hebbian rule reads it
        projections:
          smooth: {from: excitatory, weights: 0.14 * binomial(3)}

  - name: value
    scale: global
    features:
      - name: digits # two 1-out-of-10 codes
        count: 20
        transfer: sigmoid
        bias: {learn: -2}
        projections:
          forward: {from: below.excitatory}

outputs:
  digits: value.digits
