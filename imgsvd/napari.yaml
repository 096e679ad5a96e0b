name: imgsvd
display_name: imgsvd
contributions:
  commands:
    - id: imgsvd.get_reader
      title: Open an .isvd file
      python_name: imgsvd.napari:get_reader
  readers:
    - command: imgsvd.get_reader
      filename_patterns: ["*.isvd"]
      accepts_directories: false
