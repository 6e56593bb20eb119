#!/usr/bin/env bash
# Check the GitHub Actions workflows.
# shellcheck source=tools/platforms/common.sh
source "$(dirname "$0")/common.sh"

conda_environment "$folder/conda" linux-64 actionlint shellcheck
PATH="$folder/conda/bin:$PATH" actionlint "$@" .github/workflows/*.yml
echo "actionlint found nothing in" .github/workflows/*.yml
