#!/usr/bin/env bash
# Take the README's picture of a run's report, with Chromium.
#
#   screenshot.sh RUN/report.html docs/report.png [HEIGHT]
set -euo pipefail

page=$(realpath "${1:?usage: screenshot.sh PAGE PICTURE [HEIGHT]}")
picture=$(realpath -m "${2:?usage: screenshot.sh PAGE PICTURE [HEIGHT]}")
profile=$(mktemp -d)
trap 'rm -rf "$profile"' EXIT

flags=(--headless --disable-gpu --disable-quic --no-first-run --hide-scrollbars --disable-sync
    --disable-background-networking --disable-component-update --host-resolver-rules="MAP * ~NOTFOUND")
[ "$(id -u)" -ne 0 ] || flags+=(--no-sandbox) # as root, Chromium does not start without it
chromium "${flags[@]}" --user-data-dir="$profile" --window-size="1040,${3:-1000}" --screenshot="$picture" \
    "file://$page"
