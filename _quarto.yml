project:
  type: website

format:
  html:
    theme: default
    css: styles.css
    toc: true
    filters: [math.lua]
    include-in-header: math.html
    code-overflow: wrap
    code-summary: Show the code
    grid:
      body-width: 920px
      sidebar-width: 270px

website:
  title: dbn-notebooks
  page-navigation: true
  search: true
  sidebar:
    style: docked
    search: true
    collapse-level: 1
    # Quarto lists the matches of a glob without a subsection only if its file name starts with `*`.
    contents:
      - text: Start
        href: index.ipynb
      - section: Guides
        contents: guides/*_!(results|speed|api|commands|formats|contributing).ipynb
      - section: The method
        contents:
          - auto: models/*@(0[1-9]|10)_*.ipynb
          - papers/05_spectrogram_rbm.ipynb
          - auto: models/*@(1[1-9]|2[0-9]|3[0-3])_*.ipynb
      - section: Experiments
        contents:
          - experiments/tour.ipynb
          - auto: experiments/*@(evaluate|likability|multitask).ipynb
      - section: Results
        contents: guides/*_@(results|speed).ipynb
      - section: Reference
        contents: guides/*_@(api|commands|formats).ipynb
      - section: Internals
        contents:
          - auto: guides/*_contributing.ipynb
          - 00_package.ipynb
          - section: Utilities
            contents: utils/*.ipynb
          - section: Estimators
            contents: models/*@(00|3[4-9]|4[0-9])_*.ipynb
          - section: Audio
            contents: audio/*.ipynb
          - section: Data
            contents: data/*.ipynb
          - section: Features
            contents: features/*.ipynb
          - section: Inference
            contents: inference/*.ipynb
          - section: Evaluation
            contents: evaluation/*.ipynb
          - section: Reporting
            contents: reporting/*.ipynb
          - section: Papers
            contents: papers/*_!(spectrogram_rbm|rbm).ipynb
          - section: Command line and lab
            contents: [{auto: commands/*.ipynb}, cli.ipynb, lab.ipynb]
