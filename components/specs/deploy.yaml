# PIPELINE DEFINITION
# Name: deploy
# Description: Make the model's endpoint serve its champion, and give the endpoint's address, which is empty if there is none.
# Inputs:
#    dataset: str [Default: '']
#    model: str
#    recipe: str [Default: '']
# Outputs:
#    Output: str
components:
  comp-deploy:
    executorLabel: exec-deploy
    inputDefinitions:
      parameters:
        dataset:
          defaultValue: ''
          description: The output of commit. Test samples are looked for in its workspace,
            and in the chart's.
          isOptional: true
          parameterType: STRING
        model:
          description: The output of register, or a registered model's name.
          parameterType: STRING
        recipe:
          defaultValue: ''
          description: The output of snapshot. With a recipe, nothing is deployed
            unless its deploy.target is kserve.
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-deploy:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - deploy
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef deploy(model: str, recipe: str = \"\", dataset: str = \"\") ->\
          \ str:\n    \"\"\"Make the model's endpoint serve its champion, and give\
          \ the endpoint's address, which is empty if there is none.\n\n    Args:\n\
          \        model: The output of register, or a registered model's name.\n\
          \        recipe: The output of snapshot. With a recipe, nothing is deployed\
          \ unless its deploy.target is kserve.\n        dataset: The output of commit.\
          \ Test samples are looked for in its workspace, and in the chart's.\n  \
          \  \"\"\"\n    from kfvision_pipelines import runtime\n\n    return runtime.deploy(model=model,\
          \ recipe=recipe, dataset=dataset)\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: deploy
root:
  dag:
    outputs:
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: deploy
    tasks:
      deploy:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-deploy
        inputs:
          parameters:
            dataset:
              componentInputParameter: dataset
            model:
              componentInputParameter: model
            recipe:
              componentInputParameter: recipe
        taskInfo:
          name: deploy
  inputDefinitions:
    parameters:
      dataset:
        defaultValue: ''
        description: The output of commit. Test samples are looked for in its workspace,
          and in the chart's.
        isOptional: true
        parameterType: STRING
      model:
        description: The output of register, or a registered model's name.
        parameterType: STRING
      recipe:
        defaultValue: ''
        description: The output of snapshot. With a recipe, nothing is deployed unless
          its deploy.target is kserve.
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
