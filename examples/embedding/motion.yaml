# Finds what moves in a video. Its parameters start at values that work, so it needs no training.
napc: 1
size: {height: 24, width: 32}
steps: 6

layers:
  - name: pixels
    features:
      - {name: video, input: true}
      - name: background # a running average, which starts as the first frame
        initial: {from: video}
        projections:
          kept: {from: background, weights: 0.75}
          seen: {from: video, access: buffered, weights: 0.25}
  - name: blocks
    features:
      - name: motion
        transfer: square
        projections:
          now: {from: below.video, weights: {learn: 0.25}}
          before: {from: below.background, weights: {learn: -0.25}}

outputs:
  motion: blocks.motion
  background: pixels.background
