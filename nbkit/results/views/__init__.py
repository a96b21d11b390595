"""Script-free HTML and plotly figures. Styles are inline, since an untrusted notebook keeps no others."""
