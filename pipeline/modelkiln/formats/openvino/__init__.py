"""OpenVINO IR, through optimum-intel and NNCF."""
