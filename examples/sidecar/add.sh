#!/usr/bin/env bash
# Applies the patches to a running Deployment in one step, so that its pods are replaced once.
# On one that has the sidecar, it changes only the sidecar's image.
set -euo pipefail

fail() { echo "$1" >&2; exit 2; }
[ $# -ge 2 ] || fail "usage: $0 DEPLOYMENT WARMPOD_IMAGE [KUBECTL FLAGS, such as -n NAMESPACE]"
deployment=$1 image=$2 here=$(dirname "$0")
shift 2

containers=$(kubectl "$@" get deployment "$deployment" --output 'jsonpath={.spec.template.spec.initContainers[*].name}')
if [[ " $containers " == *" warmpod-sidecar "* ]]; then
  exec kubectl "$@" set image "deployment/$deployment" "warmpod-sidecar=$image"
fi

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

engine_image=$(kubectl "$@" get deployment "$deployment" --output "jsonpath={$first.image}")
grace=$(kubectl "$@" get deployment "$deployment" --output 'jsonpath={.spec.template.spec.terminationGracePeriodSeconds}')
since_0_18='vllm-openai[a-z-]*($|:(latest|nightly)$|:v?(0[.](1[89]|[2-9][0-9])|[1-9][0-9]*[.][0-9]+)[.])'
if [[ "$command $args" != *--shutdown[-_]timeout* ]]; then
  if [[ $engine_image =~ $since_0_18 ]]; then
    object=$(locally --type json --patch "$(sed "s/value: 150/value: $((grace > 150 ? grace : 150))/" "$here/shutdown-timeout.yaml")")
  else
    echo "A pod that stops will abort its requests. If $engine_image has vLLM 0.18 or later, also run:" >&2
    echo "  kubectl $* patch deployment $deployment --type json --patch-file $here/shutdown-timeout.yaml" >&2
  fi
fi
kubectl "$@" replace --filename - <<< "$object"
