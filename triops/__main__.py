"""The command line: python -m triops doctor."""

import argparse
import sys

from triops import doctor

parser = argparse.ArgumentParser("python -m triops")
parser.add_argument(
    "command", choices=["doctor"], help="check the installation and run each operator"
)
parser.parse_args()
sys.exit(doctor.main())
