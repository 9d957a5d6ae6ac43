#!/usr/bin/env bash
# Install from a wheel, then from git, and each time run the example, its tab and the command from outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv env
git clone -q "$checkout" source
env/bin/pip wheel -q --no-deps -w wheels ./source
cp -r source/examples/digits.py source/examples/unedited.py source/scripts .
rm -rf source

for package in wheels/gradguard-*.whl "git+file://$checkout"; do
  echo "== $package"
  env/bin/pip install -q -c "$checkout/constraints.txt" "$package" scikit-learn
  test -f env/lib/python*/site-packages/gradguard/py.typed
  env/bin/python digits.py logs
  env/bin/python -m scripts.served logs
  env/bin/gradguard report logs
  env/bin/gradguard run --json reports.json unedited.py
  grep -q '"verdict": "pass"' reports.json
  env/bin/gradguard check unedited.py
  status=0 && env/bin/gradguard check --no-evidence unedited.py --broken || status=$?
  test "$status" = 1
  rm -r logs gradguard-report.html reports.json
  env/bin/pip uninstall -q -y gradguard
done
