# PIPELINE DEFINITION
# Name: cleanup
# Description: Delete any job that this run's train step left. It is meant as an exit task.
components:
  comp-cleanup:
    executorLabel: exec-cleanup
deploymentSpec:
  executors:
    exec-cleanup:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - cleanup
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef cleanup() -> None:\n    \"\"\"Delete any job that this run's\
          \ train step left. It is meant as an exit task.\"\"\"\n    from kfvision_pipelines\
          \ import runtime\n\n    runtime.cleanup()\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: cleanup
root:
  dag:
    tasks:
      cleanup:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-cleanup
        taskInfo:
          name: cleanup
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
