project:
  type: website
metadata-files: [../_quarto.yml]
