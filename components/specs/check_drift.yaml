# PIPELINE DEFINITION
# Name: check-drift
# Description: Compare a prediction's files with the model's own data. A model without a reference is no failure.
# Inputs:
#    plan: str
# Outputs:
#    metrics: system.Metrics
#    page: system.HTML
components:
  comp-check-drift:
    executorLabel: exec-check-drift
    inputDefinitions:
      parameters:
        plan:
          description: The output of plan_prediction.
          parameterType: STRING
    outputDefinitions:
      artifacts:
        metrics:
          artifactType:
            schemaTitle: system.Metrics
            schemaVersion: 0.0.1
        page:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
deploymentSpec:
  executors:
    exec-check-drift:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - check_drift
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef check_drift(plan: str, metrics: dsl.Output[dsl.Metrics], page:\
          \ dsl.Output[dsl.HTML]) -> None:\n    \"\"\"Compare a prediction's files\
          \ with the model's own data. A model without a reference is no failure.\n\
          \n    Args:\n        plan: The output of plan_prediction.\n    \"\"\"\n\
          \    from kfvision_pipelines import runtime\n\n    runtime.check_drift(plan=plan,\
          \ metrics=metrics, page=page)\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: check-drift
root:
  dag:
    outputs:
      artifacts:
        metrics:
          artifactSelectors:
          - outputArtifactKey: metrics
            producerSubtask: check-drift
        page:
          artifactSelectors:
          - outputArtifactKey: page
            producerSubtask: check-drift
    tasks:
      check-drift:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-check-drift
        inputs:
          parameters:
            plan:
              componentInputParameter: plan
        taskInfo:
          name: check-drift
  inputDefinitions:
    parameters:
      plan:
        description: The output of plan_prediction.
        parameterType: STRING
  outputDefinitions:
    artifacts:
      metrics:
        artifactType:
          schemaTitle: system.Metrics
          schemaVersion: 0.0.1
      page:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
