from modelkiln.cli.main import main

main(prog_name="modelkiln")
