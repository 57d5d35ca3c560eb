# PIPELINE DEFINITION
# Name: suggest
# Description: Choose what to label next, write it with the model's answers for a labelling tool, and give that file's address.
# Inputs:
#    boxes: str [Default: '']
#    count: int
#    data: str
#    detector: str [Default: '']
#    model: str
#    output: str
#    overrides: str [Default: '']
#    url: str [Default: '']
#    workspace: str [Default: '']
# Outputs:
#    Output: str
#    page: system.HTML
#    result: system.Artifact
components:
  comp-suggest:
    executorLabel: exec-suggest
    inputDefinitions:
      parameters:
        boxes:
          defaultValue: ''
          description: 'For keypoints: a JSON file with each image''s boxes.'
          isOptional: true
          parameterType: STRING
        count:
          description: How many files to choose.
          parameterType: NUMBER_INTEGER
        data:
          description: A folder, archive or bucket of unlabelled files. {date}, {yesterday}
            and {time} are filled in.
          parameterType: STRING
        detector:
          defaultValue: ''
          description: 'For keypoints: a model that finds the boxes.'
          isOptional: true
          parameterType: STRING
        model:
          description: models:/NAME@champion, models:/NAME/VERSION, or a bundle's
            folder.
          parameterType: STRING
        output:
          description: A .json file for Label Studio, or a .xml file for CVAT. It
            may have the same words as data.
          parameterType: STRING
        overrides:
          defaultValue: ''
          description: data.max_bad and data.exclude, separated by spaces.
          isOptional: true
          parameterType: STRING
        url:
          defaultValue: ''
          description: Where Label Studio finds the copies of the chosen files, if
            not at their own address.
          isOptional: true
          parameterType: STRING
        workspace:
          defaultValue: ''
          description: 'Where predictions are kept. Empty: the chart''s, or the step''s
            KFVISION_WORKSPACE.'
          isOptional: true
          parameterType: STRING
    outputDefinitions:
      artifacts:
        page:
          artifactType:
            schemaTitle: system.HTML
            schemaVersion: 0.0.1
        result:
          artifactType:
            schemaTitle: system.Artifact
            schemaVersion: 0.0.1
      parameters:
        Output:
          parameterType: STRING
deploymentSpec:
  executors:
    exec-suggest:
      container:
        args:
        - --executor_input
        - '{{$}}'
        - --function_to_execute
        - suggest
        - --disable_artifact_previews
        command:
        - sh
        - -ec
        - 'program_path=$(mktemp -d)


          printf "%s" "$0" > "$program_path/ephemeral_component.py"

          _KFP_RUNTIME=true python3 -m kfp.dsl.executor_main                         --component_module_path                         "$program_path/ephemeral_component.py"                         "$@"

          '
        - "\nimport kfp\nfrom kfp import dsl\nfrom kfp.dsl import *\nfrom typing import\
          \ *\n\ndef suggest(\n    model: str,\n    data: str,\n    count: int,\n\
          \    output: str,\n    page: dsl.Output[dsl.HTML],\n    result: dsl.Output[dsl.Artifact],\n\
          \    url: str = \"\",\n    workspace: str = \"\",\n    overrides: str =\
          \ \"\",\n    boxes: str = \"\",\n    detector: str = \"\",\n) -> str:\n\
          \    \"\"\"Choose what to label next, write it with the model's answers\
          \ for a labelling tool, and give that file's address.\n\n    Args:\n   \
          \     model: models:/NAME@champion, models:/NAME/VERSION, or a bundle's\
          \ folder.\n        data: A folder, archive or bucket of unlabelled files.\
          \ {date}, {yesterday} and {time} are filled in.\n        count: How many\
          \ files to choose.\n        output: A .json file for Label Studio, or a\
          \ .xml file for CVAT. It may have the same words as data.\n        url:\
          \ Where Label Studio finds the copies of the chosen files, if not at their\
          \ own address.\n        workspace: Where predictions are kept. Empty: the\
          \ chart's, or the step's KFVISION_WORKSPACE.\n        overrides: data.max_bad\
          \ and data.exclude, separated by spaces.\n        boxes: For keypoints:\
          \ a JSON file with each image's boxes.\n        detector: For keypoints:\
          \ a model that finds the boxes.\n    \"\"\"\n    from kfvision_pipelines\
          \ import runtime\n\n    return runtime.suggest(\n        model=model,\n\
          \        data=data,\n        count=count,\n        output=output,\n    \
          \    page=page,\n        result=result,\n        url=url,\n        workspace=workspace,\n\
          \        overrides=overrides,\n        boxes=boxes,\n        detector=detector,\n\
          \    )\n\n"
        image: kfvision:0.2.0
pipelineInfo:
  name: suggest
root:
  dag:
    outputs:
      artifacts:
        page:
          artifactSelectors:
          - outputArtifactKey: page
            producerSubtask: suggest
        result:
          artifactSelectors:
          - outputArtifactKey: result
            producerSubtask: suggest
      parameters:
        Output:
          valueFromParameter:
            outputParameterKey: Output
            producerSubtask: suggest
    tasks:
      suggest:
        cachingOptions:
          enableCache: true
        componentRef:
          name: comp-suggest
        inputs:
          parameters:
            boxes:
              componentInputParameter: boxes
            count:
              componentInputParameter: count
            data:
              componentInputParameter: data
            detector:
              componentInputParameter: detector
            model:
              componentInputParameter: model
            output:
              componentInputParameter: output
            overrides:
              componentInputParameter: overrides
            url:
              componentInputParameter: url
            workspace:
              componentInputParameter: workspace
        taskInfo:
          name: suggest
  inputDefinitions:
    parameters:
      boxes:
        defaultValue: ''
        description: 'For keypoints: a JSON file with each image''s boxes.'
        isOptional: true
        parameterType: STRING
      count:
        description: How many files to choose.
        parameterType: NUMBER_INTEGER
      data:
        description: A folder, archive or bucket of unlabelled files. {date}, {yesterday}
          and {time} are filled in.
        parameterType: STRING
      detector:
        defaultValue: ''
        description: 'For keypoints: a model that finds the boxes.'
        isOptional: true
        parameterType: STRING
      model:
        description: models:/NAME@champion, models:/NAME/VERSION, or a bundle's folder.
        parameterType: STRING
      output:
        description: A .json file for Label Studio, or a .xml file for CVAT. It may
          have the same words as data.
        parameterType: STRING
      overrides:
        defaultValue: ''
        description: data.max_bad and data.exclude, separated by spaces.
        isOptional: true
        parameterType: STRING
      url:
        defaultValue: ''
        description: Where Label Studio finds the copies of the chosen files, if not
          at their own address.
        isOptional: true
        parameterType: STRING
      workspace:
        defaultValue: ''
        description: 'Where predictions are kept. Empty: the chart''s, or the step''s
          KFVISION_WORKSPACE.'
        isOptional: true
        parameterType: STRING
  outputDefinitions:
    artifacts:
      page:
        artifactType:
          schemaTitle: system.HTML
          schemaVersion: 0.0.1
      result:
        artifactType:
          schemaTitle: system.Artifact
          schemaVersion: 0.0.1
    parameters:
      Output:
        parameterType: STRING
schemaVersion: 2.1.0
sdkVersion: kfp-2.18.2
