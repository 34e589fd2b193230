#!/usr/bin/env bash
# Applies both patches to a running Deployment in one step, so that its pods are replaced once.
set -euo pipefail

fail() { echo "$1" >&2; exit 2; }
[ $# -ge 2 ] || fail "usage: $0 DEPLOYMENT WARMPOD_IMAGE [KUBECTL FLAGS, such as -n NAMESPACE]"
deployment=$1 image=$2 here=$(dirname "$0")
shift 2

first='.spec.template.spec.containers[0]'
command=$(kubectl "$@" get deployment "$deployment" --output "jsonpath={$first.command[*]}")
args=$(kubectl "$@" get deployment "$deployment" --output "jsonpath={$first.args[*]}")
if [[ "$command $args" == *--kv-events-config* ]]; then
  fail "$deployment already has --kv-events-config. Remove it first, or fit sidecar.yaml to its ports."
elif [[ -z $args || "$command $args" =~ sh\ -[a-z]*c\  ]]; then
  fail "$deployment does not pass vLLM's flags in args. Add those in engine-flags.yaml by hand, then apply sidecar.yaml."
fi

sidecar=$(sed "s|^  name: vllm$|  name: \"$deployment\"|; s|image: .*|image: $image|" "$here/sidecar.yaml")
object=$(kubectl "$@" get deployment "$deployment" --output yaml)
locally() { kubectl patch --local --filename - --output yaml "$@" <<< "$object"; }
object=$(locally --type json --patch-file "$here/engine-flags.yaml")
object=$(locally --patch "$sidecar")
kubectl "$@" replace --filename - <<< "$object"
