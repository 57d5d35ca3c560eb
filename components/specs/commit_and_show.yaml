# PIPELINE DEFINITION
# Name: commit-and-show
# Description: As commit, and also show samples with their labels in the UI.
# Inputs:
#    snapshot: str
# Outputs:
#    Output: str
#    preview: system.HTML
components:
  comp-commit-and-show:
    executorLabel: exec-commit-and-show
    inputDefinitions:
      parameters:
        snapshot:
          description: The output of snapshot.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        preview:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-commit-and-show:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - commit_and_show
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef commit_and_show(snapshot: str, preview: dsl.Output[dsl.HTML])\
          \ -> str:\n    \"\"\"As commit, and also show samples with their labels\
          \ in the UI.\n\n    Args:\n        snapshot: The output of snapshot.\n \
          \   \"\"\"\n    from kfvision_pipelines import runtime\n\n    return runtime.commit_and_show(snapshot=snapshot,\
          \ preview=preview)\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: commit-and-show
root:
  dag:
    outputs:
      artifacts:
        preview:
          artifactSelectors:
          - outputArtifactKey: preview
            producerSubtask: commit-and-show
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: commit-and-show
    tasks:
      commit-and-show:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-commit-and-show
        inputs:
          parameters:
            snapshot:
              componentInputParameter: snapshot
        taskInfo:
          name: commit-and-show
  inputDefinitions:
    parameters:
      snapshot:
        description: The output of snapshot.
        parameterType: STRING
  outputDefinitions:
    artifacts:
      preview:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
