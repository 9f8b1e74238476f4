# Binarisation of handwriting by a hierarchy of pixels, edges and lines (Behnke 2003, section 4.3.2).
# It takes dark ink on lighter paper, in strokes 2 to 4 pixels wide. Ink is where `foreground` exceeds `background`.
#
# The features, window sizes, transfer function, biases and the two `input` projections are the book's. It shows
# every other weight only in a figure, so their shapes are designed from its text, as are their strengths (the gains)
# but for the first ten, which `python -m examples.designed.fit_gains` fits on synthetic postcodes.
napc: 1
name: handwriting_binarization
size: {height: 96, width: 240}
steps: 20
border: wrap

constants:
  feedback: 1 # 0 cuts the pixels off from edges and lines
  # The cosines of 22.5, 45 and 67.5 degrees.
  c22: 0.92
  c45: 0.71
  c67: 0.38

order: [page, pixels, edges, lines]

layers:
  - name: pixels
    features:
      - {name: image, input: true}
      - name: darkness # with a mean of 0.5
        border: symmetric # in place of the book's smooth frame
        bias: 0.5
        projections:
          image: {from: image, weights: -1}
          mean: page.mean
      - name: foreground
        transfer: &saturating p_sigmoid(x, beta=2)
        projections:
          # The one such difference with the book's central weight of 4.031 and sum of 1.5.
          input: {from: darkness, weights: 25.5 * binomial(3) - 24 * binomial(7), bias: -0.8}
          lateral: {from: foreground, weights: &ring [[1/12, 1/6, 1/12], [1/6, 0, 1/6], [1/12, 1/6, 1/12]], gain: 1.83}
          rivals: {from: sum, weights: binomial(5), gain: -0.25}
          backward: {from: edges.edges, weights: transpose(edges.edges.forward), gain: 0.22 * feedback}
          backward_rivals: {from: edges.sum, weights: binomial(3), gain: -0.28 * feedback}
      - name: background
        transfer: *saturating
        projections:
          input: {from: darkness, weights: 24 * binomial(7) - 25.5 * binomial(3), bias: 0.75}
          lateral: {from: background, weights: *ring, gain: 2.76}
          rivals: {from: sum, weights: binomial(5), gain: -0.53}
          backward: {from: edges.edges, weights: transpose(edges.edges.forward), gain: 0.3 * feedback}
          backward_rivals: {from: edges.sum, weights: binomial(3), gain: -0.43 * feedback}
      - name: sum
        projections:
          both: {from: [foreground, background], weights: 1}

  - name: edges
    features:
      - name: edges # of a stroke: its top, bottom, left and right
        count: 4
        transfer: *saturating
        bias: -0.05
        projections:
          # Half of an odd Gabor filter is a bar beside the centre: foreground on one side, background on the other.
          forward:
            from: [pixels.foreground, pixels.background]
            gain: 0.22
            weights:
              - [&south "relu(gabor(6, 270, 6, 1.5, pi/2))", &north "relu(gabor(6, 90, 6, 1.5, pi/2))"]
              - [*north, *south]
              - [&east "relu(gabor(6, 180, 6, 1.5, pi/2))", &west "relu(gabor(6, 0, 6, 1.5, pi/2))"]
              - [*west, *east]
          forward_rivals: {from: pixels.sum, weights: binomial(6), gain: -0.55}
          # An edge continues along itself, and diagonally into the two at right angles to it.
          lateral:
            from: edges
            gain: 0.5
            weights:
              - - &row [[0, 0, 0], [0.5, 0, 0.5], [0, 0, 0]]
                - &none [[0, 0, 0], [0, 0, 0], [0, 0, 0]]
                - &rising [[0, 0, 0.5], [0, 0, 0], [0.5, 0, 0]]
                - &falling [[0.5, 0, 0], [0, 0, 0], [0, 0, 0.5]]
              - [*none, *row, *falling, *rising]
              - [*rising, *falling, &column [[0, 0.5, 0], [0, 0, 0], [0, 0.5, 0]], *none]
              - [*falling, *rising, *none, *column]
          rivals: {from: sum, weights: binomial(5), gain: -0.3}
          backward: {from: lines.lines, weights: transpose(lines.lines.forward), gain: 0.1}
          backward_rivals: {from: lines.sum, weights: binomial(3), gain: -0.1}
      - name: sum
        projections:
          all: {from: edges, weights: 1}

  - name: lines
    features:
      - name: lines # turning clockwise in steps of 22.5 degrees; the second is vertical
        count: 8
        transfer: *saturating
        bias: -0.05
        projections:
          # Two parallel ridges, one for each side of the line, each shared among the edges that face that way.
          forward:
            from: edges.edges
            gain: 0.3
            weights:
              - - c67 * relu(gabor(6, 157.5, 5, 1.5, 1))
                - c67 * relu(gabor(6, 337.5, 5, 1.5, 1))
                - c22 * relu(gabor(6, 337.5, 5, 1.5, 1))
                - c22 * relu(gabor(6, 157.5, 5, 1.5, 1))
              - - 0
                - 0
                - relu(gabor(6, 0, 5, 1.5, 1))
                - relu(gabor(6, 180, 5, 1.5, 1))
              - - c67 * relu(gabor(6, 22.5, 5, 1.5, 1))
                - c67 * relu(gabor(6, 202.5, 5, 1.5, 1))
                - c22 * relu(gabor(6, 22.5, 5, 1.5, 1))
                - c22 * relu(gabor(6, 202.5, 5, 1.5, 1))
              - - c45 * relu(gabor(6, 45, 5, 1.5, 1))
                - c45 * relu(gabor(6, 225, 5, 1.5, 1))
                - c45 * relu(gabor(6, 45, 5, 1.5, 1))
                - c45 * relu(gabor(6, 225, 5, 1.5, 1))
              - - c22 * relu(gabor(6, 67.5, 5, 1.5, 1))
                - c22 * relu(gabor(6, 247.5, 5, 1.5, 1))
                - c67 * relu(gabor(6, 67.5, 5, 1.5, 1))
                - c67 * relu(gabor(6, 247.5, 5, 1.5, 1))
              - - relu(gabor(6, 90, 5, 1.5, 1))
                - relu(gabor(6, 270, 5, 1.5, 1))
                - 0
                - 0
              - - c22 * relu(gabor(6, 112.5, 5, 1.5, 1))
                - c22 * relu(gabor(6, 292.5, 5, 1.5, 1))
                - c67 * relu(gabor(6, 292.5, 5, 1.5, 1))
                - c67 * relu(gabor(6, 112.5, 5, 1.5, 1))
              - - c45 * relu(gabor(6, 135, 5, 1.5, 1))
                - c45 * relu(gabor(6, 315, 5, 1.5, 1))
                - c45 * relu(gabor(6, 315, 5, 1.5, 1))
                - c45 * relu(gabor(6, 135, 5, 1.5, 1))
          forward_rivals: {from: edges.sum, weights: binomial(6), gain: -0.4}
          lateral:
            from: lines
            channelwise: true
            gain: 0.5
            weights: &aligned
              - [[[0.25, 0.25, 0], [0, 0, 0], [0, 0.25, 0.25]]]
              - [*column]
              - [[[0, 0.25, 0.25], [0, 0, 0], [0.25, 0.25, 0]]]
              - [*rising]
              - [[[0, 0, 0.25], [0.25, 0, 0.25], [0.25, 0, 0]]]
              - [*row]
              - [[[0.25, 0, 0], [0.25, 0, 0.25], [0, 0, 0.25]]]
              - [*falling]
          next: {from: ["lines[1:8]", "lines[0]"], channelwise: true, weights: *aligned, gain: 0.15}
          previous: {from: ["lines[7]", "lines[0:7]"], channelwise: true, weights: *aligned, gain: 0.15}
          # Only similar orientations compete, so that lines can cross.
          rivals:
            from: [vertical, horizontal]
            gain: -0.3
            weights:
              [&upright [binomial(3), 0], *upright, *upright, *upright, &flat [0, binomial(3)], *flat, *flat, *flat]
      - name: vertical
        projections:
          all: {from: "lines[0:4]", weights: 1}
      - name: horizontal
        projections:
          all: {from: "lines[4:8]", weights: 1}
      - name: sum
        projections:
          all: {from: [vertical, horizontal], weights: 1}

  - name: page
    scale: global
    features:
      - name: mean
        projections:
          image: {from: pixels.image, weights: mean}

outputs:
  foreground: pixels.foreground
  background: pixels.background
